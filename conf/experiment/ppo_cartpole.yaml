# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - /tuning: ppo_cartpole
  - override /algo: ppo

env:
  id: CartPole-v1
  replicas: 8
steps: 100_000
