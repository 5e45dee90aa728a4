"""Walks two runs in causal order, and holds each tensor to what rounding and its inputs explain."""
