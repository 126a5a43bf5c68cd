# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - override /algo: td3

env:
  id: Pendulum-v1
  replicas: 1
steps: 20_000
algo:
  buffer_size: 200_000
  learning_starts: 10_000
  gamma: 0.98
  action_noise: {_target_: stable_baselines3.common.noise.NormalActionNoise, sigma: 0.1}
