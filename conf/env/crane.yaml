# Each replica starts a simulator of its own. experiment=ppo_crane has settings that learn it sooner.
id: gymwire.envs.examples.crane:Crane
replicas: 4
connection:
  command: python -m gymwire.envs.examples.crane
