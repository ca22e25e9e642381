"""The way of a worker's output into its file and onto the console."""

import os
import threading
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from nccl_supervisor.agent.launched import tee
from nccl_supervisor.agent.runtime.console import Console, write_all
from support.sandbox import DEADLINE_S


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("a\r\n", min_size=1).map(str.encode)))
def test_the_prefixes_do_not_depend_on_where_the_pipe_cuts(chunks):
    shown = []
    lines = tee.Lines(b">", shown.extend)
    for chunk in [*chunks, b"z"]:
        lines.take(chunk)
    lines.end()

    assert b"".join(shown) == b"".join(b">" + line for line in b"".join([*chunks, b"z\n"]).splitlines(True))


def test_a_line_beyond_the_limit_has_one_prefix_too(monkeypatch):
    monkeypatch.setattr(tee, "_MAX_LINE_BYTES", 4)
    lines = tee.Lines(b">", (shown := []).extend)
    for chunk in (b"abc", b"def", b"ghij", b"k\nl"):
        lines.take(chunk)
    lines.end()

    assert shown == [b">abcdef", b"ghij", b"k\n", b">l\n"]


def shown_after_a_pause(path, data):
    """Nobody reads the console until the worker has written everything."""

    def guard(_, write):
        try:
            write()
        except OSError:
            return

    def finish():
        pumping.join()
        console.flush(DEADLINE_S)
        os.close(console_end)

    (source, worker), (reader, console_end) = os.pipe(), os.pipe()
    console = Console(console_end)
    lines = tee.Lines(b"", lambda whole: console.write(b"".join(whole), had_room=True))
    pumping = threading.Thread(target=tee.Pump(source, tee.LogFile(path), guard, console, lines).run, daemon=True)
    pumping.start()
    write_all(worker, data)
    os.close(worker)
    assert console.unwritten_bytes < 2 << 20
    threading.Thread(target=finish, daemon=True).start()
    with open(reader, "rb") as file:
        return file.read()


def test_a_reader_that_pauses_gets_everything_from_the_file(tmp_path):
    data = b"".join(b"%999d\n" % number for number in range(24_000))

    assert shown_after_a_pause(tmp_path / "log", data) == data


def test_what_neither_the_disk_nor_memory_can_hold_is_counted(monkeypatch):
    monkeypatch.setattr(tee, "_MAX_UNFILED_BYTES", 1 << 20)
    shown = shown_after_a_pause(Path("/dev/full"), b"\n" * (4 << 20)).decode()
    notices = [line.split() for line in shown.split("\n") if line]

    assert sum(int(words[2]) for words in notices) + shown.count("\n") - len(notices) == 4 << 20
    assert notices
