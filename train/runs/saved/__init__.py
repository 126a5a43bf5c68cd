"""Saved policies and checkpoints."""
