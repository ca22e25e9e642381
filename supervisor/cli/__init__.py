"""The `supervisor` command. It may use every other part, and nothing uses it."""
