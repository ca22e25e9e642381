"""Reads a --keep-dir in one process, for `load_kept()`."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

import torch

from nccl_supervisor.ncclext.keep import dtensors, tree
from nccl_supervisor.ncclext.keep.layout import Place
from nccl_supervisor.ncclext.keep.state import GENERATORS, plain_mode
from nccl_supervisor.ncclext.keep.stored import MismatchError, StoredStep
from nccl_supervisor.ncclext.shared import keep_dir


def load_furthest(folder: str | os.PathLike[str], rank: int) -> tuple[int, dict[str, Any]]:
    folder, troubles = Path(folder).expanduser(), []
    for step in keep_dir.best_first(folder):
        try:
            states = _load(StoredStep.in_folder(step), rank)
        except (OSError, keep_dir.DamagedError, MismatchError) as error:
            troubles.append(str(error))
            continue
        if troubles:
            warnings.warn(f"load_kept() falls back on step {step.step:,}, since {troubles[0]}", stacklevel=3)
        return step.step, states
    if troubles:
        raise ValueError(f"no step in {folder} can be read: {'; '.join(troubles)}")
    raise FileNotFoundError(f"{folder} holds no complete step. Give the folder that the job had as --keep-dir.")


def _load(step: StoredStep, rank: int) -> dict[str, Any]:
    if not 0 <= rank < len(step.ranks):
        raise ValueError(f"the state was kept by ranks 0 to {len(step.ranks) - 1}, so there is no rank {rank}")
    stored = step.rank(rank)

    def whole(path: tree.Path, place: Place, sharding: str) -> torch.Tensor:
        if not sharding or (shard := dtensors.Shard.read(sharding)).is_replica:
            return stored.view(place).clone()
        tensor = torch.empty(shard.shape, dtype=place.dtype, device="cpu")
        for index, piece in step.pieces(path, [0] * tensor.dim(), tensor.shape):
            tensor[index] = piece
        return tensor

    with plain_mode():
        states = stored.assemble(whole)
    del states[GENERATORS]
    return states
