"""A run's copy at a storage URL."""
