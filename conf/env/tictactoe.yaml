# experiment=maskable_ppo_tictactoe has settings that learn it sooner.
id: gymwire.envs.examples.tictactoe:TicTacToe
launch: python -m gymwire.envs.examples.tictactoe --port %port%
connection:
  url: tcp://127.0.0.1:%port%
