# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - override /algo: sac

env:
  id: MountainCarContinuous-v0
  replicas: 1
steps: 50_000
algo:
  batch_size: 512
  buffer_size: 50_000
  learning_starts: 0
  gamma: 0.9999
  ent_coef: 0.1
  tau: 0.01
  train_freq: 32
  gradient_steps: 32
  use_sde: true
  policy_kwargs: {log_std_init: -3.67, net_arch: [64, 64]}
