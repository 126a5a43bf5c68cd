# With PPO, tuning/ppo_cartpole.yaml applies too.
id: gymwire.envs.examples.cartpole:CartPole
launch: python -m gymwire.envs.examples.simulator cartpole --port %port%
connection:
  url: ws://127.0.0.1:%port%
