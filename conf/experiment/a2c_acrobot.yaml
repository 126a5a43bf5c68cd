# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - override /algo: a2c

env:
  id: Acrobot-v1
  replicas: 16
steps: 500_000
normalize: true
