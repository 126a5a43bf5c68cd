"""Getting a job its workers, on this machine or on a cluster."""
