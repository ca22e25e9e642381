"""Carries out what the node's core decides: the stream, the timers and the stages of an attempt."""
