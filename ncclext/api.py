"""What a script may call. Both functions also work without a supervisor."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nccl_supervisor.ncclext.runtime import current

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@contextlib.contextmanager
def expect_pause(seconds: float) -> Iterator[None]:
    """Run no timeout for this rank inside the block, for at most `seconds`.

    PyTorch's own timeout still runs on the ranks that wait: give the group one that is long enough.
    """
    if not 0 <= seconds < math.inf:
        raise ValueError(f"expect_pause needs a finite number of seconds, 0 or more, not {seconds!r}")
    with current.pause(seconds):
        yield


@contextlib.contextmanager
def process_group(backend: str | None = None, **options: Any) -> Iterator[ProcessGroup]:
    """Initialise the default group, with the arguments of `init_process_group`, and end it in the right way.

    After a clean end, or `sys.exit(0)`, an `async_save` is awaited, and the group is flushed and destroyed. After an
    exception it is left as it is, since a destroy would wait for peers that wait for this rank. If they do, that is a
    crash at once.
    """
    import torch.distributed as dist

    from nccl_supervisor.ncclext.backends import c10d
    from nccl_supervisor.ncclext.observe import pending_save

    def destroy() -> None:
        if dist.is_initialized():
            while pending_save.is_distributed_save_under_way():
                time.sleep(0.05)
            c10d.flush_gloo()
            dist.destroy_process_group()

    dist.init_process_group(backend, **options)
    try:
        assert dist.group.WORLD is not None
        yield dist.group.WORLD
    except SystemExit as exit_request:
        if not exit_request.code:
            destroy()
        raise
    except Exception as error:
        if current.monitor is not None:
            current.monitor.note_abandoned(error)
        raise
    destroy()
