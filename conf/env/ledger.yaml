id: gymwire.envs.examples.ledger:Ledger
launch: python -m gymwire.envs.examples.simulator ledger --port %port%
connection:
  url: ws://127.0.0.1:%port%
replicas: 8 # its episodes do not repeat from a seed, so the default would be one
