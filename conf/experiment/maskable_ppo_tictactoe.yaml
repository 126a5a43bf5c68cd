# @package _global_
defaults:
  - override /algo: maskable_ppo
  - override /env: tictactoe

algo:
  n_steps: 64
  batch_size: 256
  learning_rate: 3e-3
steps: 20_000
eval:
  episodes: 200
