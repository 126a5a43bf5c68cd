# @package _global_
defaults:
  - override /algo: maskable_ppo

env:
  id: Taxi-v4
  replicas: 16
algo:
  n_steps: 128
  batch_size: 512
  n_epochs: 6
  gamma: 0.95
  gae_lambda: 0.9
  learning_rate: lin_4e-3
  ent_coef: 0.03
steps: 100_000
