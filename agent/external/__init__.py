"""Watches the workers that another launcher starts, under `supervisor agent`."""
