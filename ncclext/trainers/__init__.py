"""`keep()` for trainers that own the loop. Neither library is imported until its function is called."""

from __future__ import annotations

import os
from typing import Any


def keep_trainer(trainer: Any, checkpoint: str | os.PathLike[str] | bool | None = None, **values: object) -> Any:
    """Keep the state of a Hugging Face Trainer, and any further values. Returns what `train` should resume from.

        trainer.train(resume_from_checkpoint=nccl_supervisor.keep_trainer(trainer, last_checkpoint))

    If there is no kept state, that is `checkpoint` as it was given.
    """
    from nccl_supervisor.ncclext.trainers import hugging_face

    return hugging_face.attach(trainer, values) or checkpoint


def keep_callback(**values: object) -> Any:
    """A callback that keeps the state of a Lightning Trainer, and any further values.

    trainer = lightning.Trainer(callbacks=[nccl_supervisor.keep_callback()])
    """
    from nccl_supervisor.ncclext.trainers import lightning_fit

    return lightning_fit.callback(values)
