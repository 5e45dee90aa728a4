"""The search for two runs that cannot be replayed. Each site is judged by the error that it adds to what it gets."""
