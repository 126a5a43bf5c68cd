"""SB3's algorithms, with their buffers filled from the workers' fragments."""
