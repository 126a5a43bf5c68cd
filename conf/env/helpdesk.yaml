# experiment=ppo_helpdesk has settings that learn it sooner.
id: gymwire.envs.examples.helpdesk:Helpdesk
launch: python -m gymwire.envs.examples.helpdesk --port %port%
connection:
  url: tcp://127.0.0.1:%port%
