"""The envs that a worker keeps alive: building, recovering and measuring them. Imports no torch."""
