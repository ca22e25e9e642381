"""Warm starts: a worker that waits before its script's first line, with the heavy imports done."""
