"""Where a learner's steps come from, at either pace."""
