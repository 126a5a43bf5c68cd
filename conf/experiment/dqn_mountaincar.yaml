# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - override /algo: dqn

env:
  id: MountainCar-v0
  replicas: 1
steps: 120_000
algo:
  learning_rate: 4e-3
  batch_size: 128
  buffer_size: 10_000
  learning_starts: 1000
  gamma: 0.98
  target_update_interval: 600
  train_freq: 16
  gradient_steps: 8
  exploration_fraction: 0.2
  exploration_final_eps: 0.07
  policy_kwargs: {net_arch: [256, 256]}
