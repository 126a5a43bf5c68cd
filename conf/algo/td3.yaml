# Add any argument of SB3's TD3, under SB3's name.
_target_: stable_baselines3.TD3
