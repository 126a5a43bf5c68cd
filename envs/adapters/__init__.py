"""Typed, plain and old envs in the Gymnasium form that SB3 takes."""
