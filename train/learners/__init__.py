"""SB3's algorithms, fed by the workers' fragments."""
