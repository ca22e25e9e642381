"""Measures the node and its processes from outside."""
