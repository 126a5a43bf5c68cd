# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - override /algo: td3

env:
  id: MountainCarContinuous-v0
  replicas: 1
steps: 300_000
algo:
  action_noise: {_target_: stable_baselines3.common.noise.OrnsteinUhlenbeckActionNoise, sigma: 0.5}
