"""Gives the supervisor what it needs to find faults that make no noise."""
