# An OpenEnv server. It serves one replica, unless its max_concurrent_envs allows more.
id: gymwire.envs.bridges.openenv:OpenEnv
replicas: 1
connection:
  url: http://127.0.0.1:8000
