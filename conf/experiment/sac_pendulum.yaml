# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - override /algo: sac

env:
  id: Pendulum-v1
  replicas: 1
steps: 20_000
algo:
  learning_rate: 1e-3
