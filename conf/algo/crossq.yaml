# Add any argument of sb3-contrib's CrossQ, under its own name.
_target_: sb3_contrib.CrossQ
