"""Rewrites the reference in docs/cli.md from the commands themselves. `make docs` runs it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from nccl_supervisor.supervisor.cli.flags.trust import CLIENT_FLAGS
from nccl_supervisor.supervisor.cli.main import supervisor

PAGE = Path(__file__).parents[1] / "docs" / "cli.md"
_BEGIN = "<!-- Written by `make docs` from the commands themselves. -->\n"
_END = "<!-- End of what `make docs` writes. -->\n"
_CLIENT_TITLE = "Flags that reach a supervisor"


def updated(page: str) -> str:
    before, rest = page.split(_BEGIN)
    _, after = rest.split(_END)
    blocks = [block for name, command in supervisor.commands.items() for block in _command(name, command)]
    blocks += [f"### {_CLIENT_TITLE}", _table(CLIENT_FLAGS)]
    return before + _BEGIN + "\n" + "\n\n".join(blocks) + "\n\n" + _END + after


def _command(name: str, command: click.Command) -> Iterator[str]:
    prose, _, example = inspect.cleandoc(command.help or "").partition("\b\n")
    context = click.Context(command, info_name=name)
    yield f"### supervisor {name}"
    yield _escaped(prose.strip())
    usage = " ".join(["supervisor", name, *command.collect_usage_pieces(context)])
    examples = (line.strip() for line in example.splitlines() if line.startswith(" "))
    yield "\n".join(["```text", usage, *examples, "```"])
    flags = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
    is_client = all(flag in flags for flag in CLIENT_FLAGS)
    if own := [flag for flag in flags if not (is_client and flag in CLIENT_FLAGS)]:
        yield _table(own)
    if is_client:
        yield f"It takes the [{_CLIENT_TITLE.lower()}](#{_CLIENT_TITLE.lower().replace(' ', '-')})."


def _table(flags: Sequence[click.Option]) -> str:
    rows = [("Flag", "Meaning", "Default", "Variable"), *map(_row, flags)]
    used = [column for column in zip(*rows, strict=True) if any(column[1:])]
    head, *body = zip(*used, strict=True)
    lines = (" | ".join(cell.replace("|", "\\|") for cell in row) for row in (head, ["---"] * len(head), *body))
    return "\n".join(f"| {line} |" for line in lines)


def _row(flag: click.Option) -> tuple[str, str, str, str]:
    meaning, _, stated = (flag.help or "").partition("  [default: ")
    shown = flag.show_default or type(flag.default) is int
    default = stated.removesuffix("]") or (str(flag.default).removesuffix(".0") if shown else "")
    choices = "|".join(map(str, flag.type.choices)) if isinstance(flag.type, click.Choice) else ""
    value = "" if flag.is_flag else f" {choices or flag.metavar or flag.type.name.upper()}"
    variables = [flag.envvar] if isinstance(flag.envvar, str) else flag.envvar or []
    names = ", ".join(sorted([*flag.opts, *flag.secondary_opts], key=len))
    return f"`{names}{value}`", _escaped(meaning), _escaped(default), ", ".join(f"`{each}`" for each in variables)


def _escaped(text: str) -> str:
    """Help is plain text, in which a flag or a piece of JSON has no backticks."""
    return re.sub(r"(`[^`]*`)|((?<![\w-])--?[a-z][\w-]*|\$?\{.*\})", lambda found: found[1] or f"`{found[2]}`", text)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
