# Chosen by algo=module.Class. Any SB3-compatible algorithm runs in lock-step on the workers.
_target_: ???
