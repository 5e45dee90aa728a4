"""Models and functions from other libraries, which are imported here and nowhere else."""
