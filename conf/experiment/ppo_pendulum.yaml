# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - override /algo: ppo

env:
  id: Pendulum-v1
  replicas: 4
steps: 100_000
algo:
  n_steps: 1024
  gamma: 0.9
  learning_rate: 1e-3
  use_sde: true
  sde_sample_freq: 4
