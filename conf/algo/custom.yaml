# Chosen by algo=module.Class.
_target_: ???
