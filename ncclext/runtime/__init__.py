"""Obeys the agent: the socket, the fence, the abort and the report of an exit."""
