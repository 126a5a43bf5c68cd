# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - override /algo: ppo

env:
  id: Acrobot-v1
  replicas: 16
steps: 1_000_000
normalize: true
algo:
  n_steps: 256
  n_epochs: 4
  gae_lambda: 0.94
