"""Builds a worker's heartbeats, looks and last words."""
