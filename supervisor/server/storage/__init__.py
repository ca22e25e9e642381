"""Keeps the jobs on disk."""
