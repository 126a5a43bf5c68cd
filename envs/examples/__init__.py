"""Small environments with their simulators, each named by a file in conf/env."""
