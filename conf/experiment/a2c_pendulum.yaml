# @package _global_
# Tuned by the RL Baselines3 Zoo.
defaults:
  - override /algo: a2c

env:
  id: Pendulum-v1
  replicas: 8
steps: 1_000_000
normalize: true
algo:
  n_steps: 8
  gamma: 0.9
  gae_lambda: 0.9
  learning_rate: lin_7e-4
  vf_coef: 0.4
  use_sde: true
  policy_kwargs: {log_std_init: -2, ortho_init: false}
