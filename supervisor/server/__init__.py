"""Carries out what the core decides: the gRPC service, the timers, and the history on disk."""
