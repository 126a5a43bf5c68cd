"""The places where a worker can live, and the connection to Ray."""
