# experiment=ppo_notes has settings that learn it sooner.
id: gymwire.envs.examples.notes:Notes
launch: python -m gymwire.envs.examples.notes --port %port%
connection:
  url: tcp://127.0.0.1:%port%
