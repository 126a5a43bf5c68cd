# Add any argument of SB3's PPO, under SB3's name.
_target_: stable_baselines3.PPO
