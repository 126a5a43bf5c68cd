# Add any argument of sb3-contrib's MaskablePPO, under its own name.
_target_: sb3_contrib.MaskablePPO
