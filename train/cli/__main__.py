"""How a submitted job starts the command."""

from . import main

main()
