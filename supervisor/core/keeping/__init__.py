"""Decides which snapshots the ranks take, and which one they restore."""
