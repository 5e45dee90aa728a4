"""A run of a model: its call sites and values, how they are captured, and how the user's state is guarded."""
