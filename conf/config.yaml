# `python train/run.py --help` lists every setting with its default.
# Files in a conf/ of your own, in the folder that you run from, win over the ones here.
defaults:
  - algo: ppo
  - env: null # cartpole_ws, unless something sets env.id
  - _self_
  - experiment: null
