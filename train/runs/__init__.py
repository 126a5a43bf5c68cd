"""What a run keeps: its folder, logs, policies and checkpoints."""
