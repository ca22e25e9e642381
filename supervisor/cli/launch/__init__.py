"""Hosts an agent, and on one node the supervisor, in the process of `run` or `agent`."""
