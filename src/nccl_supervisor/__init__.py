"""A fault-tolerance supervisor for distributed PyTorch training.

Scripts need nothing from this package. Every worker imports it all the same, so it stays light.
"""

from nccl_supervisor.ncclext.api import expect_pause, process_group
from nccl_supervisor.ncclext.keep.kept import Kept, KeptState, keep, load_kept
from nccl_supervisor.ncclext.trainers import keep_callback, keep_trainer

__all__ = ["Kept", "KeptState", "expect_pause", "keep", "keep_callback", "keep_trainer", "load_kept", "process_group"]
