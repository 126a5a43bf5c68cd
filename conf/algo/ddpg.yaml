# Add any argument of SB3's DDPG, under SB3's name.
_target_: stable_baselines3.DDPG
