# Add any argument of sb3-contrib's RecurrentPPO, under its own name.
_target_: sb3_contrib.RecurrentPPO
