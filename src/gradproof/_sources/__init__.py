"""Other libraries, which are imported here and nowhere else."""
