"""Worlds with many agents, each in the one form that the workers act in."""
