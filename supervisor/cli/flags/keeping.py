"""The flags for kept state."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.supervisor.cli.flags.values import Duration, Size, our_flag
from nccl_supervisor.supervisor.cli.launch import addresses
from nccl_supervisor.supervisor.cli.launch.addresses import HostPort

if TYPE_CHECKING:
    from nccl_supervisor.agent.keeping.node import KeepSettings

DEFAULT_KEEP_EVERY_S = 600.0
_MAX_STEM = 64

FLAGS = [
    our_flag(
        "keep-memory",
        "The most host memory that keep() may use on this node.  [default: half of what is free]",
        type=Size(),
    ),
    our_flag(
        "keep-dir",
        "A folder that all nodes share. The state of keep() is written there, and a new launch resumes from it.",
        metavar="DIR",
    ),
    our_flag(
        "keep-every",
        "How often --keep-dir is written, besides when the job is stopped or fails.  [default: 10m]",
        type=Duration(),
    ),
]


def name_of_command(program: str, words: Sequence[str]) -> str:
    """For a job without a name, by which a later launch of the same command knows its --keep-dir."""
    digest = hashlib.sha256(b"\0".join(map(os.fsencode, [Path(program).name, *words]))).hexdigest()
    return f"{plain(Path(program).stem)[:_MAX_STEM]}-{digest[:8]}"


def settings(
    flags: Mapping[str, Any], owner: str, supervisor: HostPort | None, endpoint: Endpoint | None
) -> KeepSettings:
    """It touches no disk, which may hang."""
    # The other commands should not pay for these.
    from nccl_supervisor.agent.keeping.folder import Folder
    from nccl_supervisor.agent.keeping.node import KeepSettings
    from nccl_supervisor.agent.keeping.peers import PeerSettings

    folder = peers = None
    if flags["keep_dir"] is not None:
        if not (given := flags["keep_dir"]) or "://" in given:
            raise click.UsageError(f"--keep-dir={given}: give a folder's path. A bucket must be mounted as one.")
        folder = Folder(Path(os.path.abspath(given)), owner)
    elif flags["keep_every"] is not None:
        raise click.UsageError("--keep-every says how often --keep-dir is written, so give that too.")
    if supervisor and endpoint:
        local_address = (flags.get("local_addr") or "").strip("[]")
        peers = PeerSettings(
            find_host=lambda: local_address or addresses.own_address(supervisor),
            is_public=not addresses.is_loopback(local_address or supervisor.host),
            token=endpoint.token,
            uses_tls=bool(flags["tls_ca"] or flags["tls_cert"]),
        )
    return KeepSettings(flags["keep_memory"], folder, peers)
