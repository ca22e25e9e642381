"""Hears the ranks: their connections, messages, stack dumps and processes."""
