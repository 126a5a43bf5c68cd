# A game that uses the Godot RL Agents plugin. Start it from the editor, or launch one for each replica:
#   env.launch="./game.x86_64 --headless --port=%port% --env_seed=%index%" env.replicas=4
id: gymwire.envs.bridges.godot:Godot
launch_per: replica
replicas: 1
connection:
  url: tcp://127.0.0.1:11008
  listen: true
  length_prefix: little
