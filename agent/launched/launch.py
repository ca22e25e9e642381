"""What a node has been asked to run."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

UNFIT_STATUS = 75  # EX_TEMPFAIL: the job is fine, and another node may do.


class LaunchError(Exception):
    """The node cannot run what it was asked to. The text names the cause and the cure, in one line."""


class Streams(enum.IntFlag):
    """The values of torchrun's --redirects and --tee."""

    NONE = 0
    STDOUT = 1
    STDERR = 2


@dataclass(frozen=True)
class LogSettings:
    """The values of torchrun's log flags."""

    folder: Path | None = None
    redirects: Mapping[int, Streams] = field(default_factory=dict)  # By local rank, like `tee`.
    tee: Mapping[int, Streams] = field(default_factory=dict)
    prefix_template: str | None = None
    shown_ranks: frozenset[int] | None = None  # None: all.
    duplicate_filters: Mapping[Streams, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    """The command of this node's workers, their number, and the settings of their store, logs and standbys."""

    command: list[str]
    environment: Mapping[str, str]  # The launcher's, as the user gave it.
    workers: int
    run_id: str
    role: str
    virtual_local_rank: bool
    signals_to_handle: str
    store_host: str | None  # None: choose one.
    store_port: int  # 0: any.
    store_is_public: bool  # Other machines must reach it.
    logs: LogSettings
    standbys: bool = False
    standbys_use_gpus: bool = False
    preload: tuple[str, ...] = ()
