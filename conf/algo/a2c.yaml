# Add any argument of SB3's A2C, under SB3's name.
_target_: stable_baselines3.A2C
