"""From a command line and YAML files to validated settings."""
