# @package _global_
defaults:
  - override /algo: ppo
  - override /env: notes

algo:
  n_steps: 32
  gamma: 0 # An answer has no effect on what comes next.
steps: 5_000
