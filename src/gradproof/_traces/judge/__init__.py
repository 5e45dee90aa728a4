"""`diff`: what a training run adds to the comparison in `_compare`, such as batches, updates and ranks."""
