"""Watches a training run without changing it."""
