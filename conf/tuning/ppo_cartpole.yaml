# @package _global_
# PPO on CartPole, as tuned by the RL Baselines3 Zoo.
algo:
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: lin_1e-3
  clip_range: lin_0.2
