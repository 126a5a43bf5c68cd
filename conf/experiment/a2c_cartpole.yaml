# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - override /algo: a2c

env:
  id: CartPole-v1
  replicas: 8
steps: 500_000
