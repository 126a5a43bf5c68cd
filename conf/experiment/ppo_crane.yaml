# @package _global_
defaults:
  - override /algo: ppo
  - override /env: crane

algo:
  n_steps: 128
  gamma: 0.8
  gae_lambda: 0.8
  learning_rate: 1e-3
steps: 12_000
