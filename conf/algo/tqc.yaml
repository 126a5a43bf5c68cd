# Add any argument of sb3-contrib's TQC, under its own name.
_target_: sb3_contrib.TQC
