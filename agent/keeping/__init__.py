"""Holds the workers' state in memory that outlives them."""
