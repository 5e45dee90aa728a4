"""The search for a difference between two models that can be replayed in the float64 shadow. Start at `search.py`."""
