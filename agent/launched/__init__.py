"""Starts the workers and their store, under `supervisor run`."""
