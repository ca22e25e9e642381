"""Puts the values of the core into words. Nothing here decides anything."""
