# Add any argument of sb3-contrib's QRDQN, under its own name.
_target_: sb3_contrib.QRDQN
