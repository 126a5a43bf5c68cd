id: gymwire.envs.examples.crowds:CartPoles
launch: python -m gymwire.envs.examples.simulator cartpole --agents 8 --port %port%
connection:
  url: ws://127.0.0.1:%port%
replicas: 2
