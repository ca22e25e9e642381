"""Takes snapshots of a script's state into its agent's memory, and restores them after a restart.

Only `kept` is loaded before a script calls `keep()`. The other modules import torch.
"""
