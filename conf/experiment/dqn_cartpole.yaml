# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - override /algo: dqn

env:
  id: CartPole-v1
  replicas: 1
steps: 50_000
algo:
  learning_rate: 2.3e-3
  batch_size: 64
  buffer_size: 100_000
  learning_starts: 1000
  target_update_interval: 10
  train_freq: 256
  gradient_steps: 128
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
  policy_kwargs: {net_arch: [256, 256]}
