"""Carries out the supervisor's orders for --keep-dir, one at a time, and never lets a disk hold up anything else."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import Future

from nccl_supervisor.agent.keeping import folder
from nccl_supervisor.agent.keeping.files import Extent
from nccl_supervisor.agent.keeping.folder import Folder, FolderError
from nccl_supervisor.agent.keeping.memory import KeptMemory, part_of
from nccl_supervisor.agent.system import background
from nccl_supervisor.agent.system.background import AbandonedError, Progress, in_thread
from nccl_supervisor.ncclext.shared.keep_dir import StepFolder
from nccl_supervisor.ncclext.shared.keep_messages import Part
from nccl_supervisor.proto.text import seconds_text
from nccl_supervisor.proto.timeouts import DISK_STILL_S
from nccl_supervisor.proto.v1.keep_dir_pb2 import DiskAnswer, DiskOrder
from nccl_supervisor.proto.v1.keeping_pb2 import WrittenStep

_MOST_WRITERS = 4
_LOOK_EVERY_S = 0.25


class Disk:
    """The order under way, and the buffers that it reads from."""

    def __init__(
        self,
        place: Folder | None,
        memory: KeptMemory,
        answer: Callable[[DiskAnswer], None],
        on_free: Callable[[], None],
    ) -> None:
        self._folder = place
        self._memory = memory
        self._answer = answer
        self._on_free = on_free
        self._last_id = 0
        self._task: asyncio.Task[None] | None = None
        self._progress = Progress()
        self._reading: list[Extent] = []

    def obey(self, order: DiskOrder, launch: str) -> None:
        if order.id <= self._last_id:
            return
        self.abandon()
        self._last_id, self._progress = order.id, Progress()
        # Now, since the next order may be for a snapshot into that very buffer.
        found = [self._memory.find(part.digest) for part in order.write.parts]
        self._reading = list(filter(None, found))
        for extent in self._reading:
            extent.file.is_being_read = True
        self._task = asyncio.create_task(self._carry_out(order, launch, self._progress))

    def give_way(self) -> None:
        """To a last snapshot, which needs the buffer and is about to be written itself."""
        if self._reading:
            self.abandon()
            self._answer(DiskAnswer(id=self._last_id, gave_way=True))

    def abandon(self) -> None:
        self._progress.is_abandoned = True
        if self._task:
            self._task.cancel()
        self._let_go()

    def _let_go(self) -> None:
        reading, self._reading = self._reading, []
        for extent in reading:
            extent.file.is_being_read = False
        if reading:
            self._on_free()

    async def _carry_out(self, order: DiskOrder, launch: str, progress: Progress) -> None:
        answer = DiskAnswer(id=order.id)
        try:
            if (place := self._folder) is None:
                raise FolderError("it has no --keep-dir. Give all nodes the same")
            step = StepFolder.within(place.path, order.step.id, order.step.step)
            if order.HasField("list"):
                ranges = [(each.above, each.up_to, each.why) for each in order.list.retire]
                listing = functools.partial(place.resumable, order.list.retire_up_to, order.list.why, ranges)
                steps, answer.passed_over = await in_thread(listing)
                answer.steps.extend(WrittenStep(id=each.id, step=each.step) for each in steps)
            elif order.HasField("write"):
                begin = functools.partial(place.begin, step, launch, order.launched_at)
                await self._write(begin, step, list(map(part_of, order.write.parts)), progress)
            elif order.HasField("commit"):
                ranks = [list(map(part_of, each.parts)) for each in order.commit.ranks]
                await in_thread(functools.partial(place.commit, step, ranks, order.commit.parent_id))
            else:
                await in_thread(functools.partial(place.discard, step))
        except (OSError, ValueError, FolderError, AbandonedError) as error:
            progress.is_abandoned = True
            self._let_go()
            answer.trouble = (f"{self._folder.path}: " if self._folder else "") + background.reason(error)
        self._answer(answer)

    async def _write(self, begin: Callable[[], None], step: StepFolder, parts: list[Part], progress: Progress) -> None:
        if len(self._reading) < len(parts):
            raise FolderError("the step has left the memory")
        syncs: list[Future[None]] = []

        def write(part: Part, extent: Extent) -> None:
            file = folder.write_unsynced(step.file_of(part), progress.watching(extent.pieces()))
            # Even if another part fails: a file that stays open keeps its place on a full disk.
            syncs.append(background.start(functools.partial(folder.sync_and_close, file)))

        writes = [functools.partial(write, *pair) for pair in zip(parts, self._reading, strict=True)]
        await _while_moving(in_thread(begin), progress)
        await _while_moving(background.each_in_threads(writes, _MOST_WRITERS), progress)
        del writes  # A sync may take minutes, and should hold no memory.
        self._let_go()
        await asyncio.gather(*map(asyncio.wrap_future, syncs))


async def _while_moving(work: Coroutine[None, None, None], progress: Progress) -> None:
    """No newer step can be kept meanwhile, so a disk that stands still is given up."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=_LOOK_EVERY_S))[0]:
            if progress.still_s > DISK_STILL_S:
                raise FolderError(f"the disk has taken nothing for {seconds_text(DISK_STILL_S)}")
        task.result()
    finally:
        task.cancel()
