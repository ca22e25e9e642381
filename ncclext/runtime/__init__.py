"""Obeys the agent: the socket, the fence, the abort, the report of an exit, and the pauses."""
