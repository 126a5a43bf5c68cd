"""A run's tables, curves and faults."""
