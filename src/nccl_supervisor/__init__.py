"""A fault-tolerance supervisor for distributed PyTorch training.

Scripts need nothing from this package. Every worker imports it all the same, so it stays light.
"""

from nccl_supervisor.ncclext.api import expect_pause, process_group

__all__ = ["expect_pause", "process_group"]
