# @package _global_
defaults:
  - override /algo: tqc

env:
  id: Pendulum-v1
  replicas: 1
algo:
  learning_rate: 1e-3
  policy_kwargs:
    net_arch: [128, 128]
steps: 8_000
