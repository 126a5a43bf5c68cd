# Add any argument of sb3-contrib's TRPO, under its own name.
_target_: sb3_contrib.TRPO
