"""`supervisor export`: ncclext as plain files, for a training image that does not have this package."""

from __future__ import annotations

import os
import shlex
import shutil
import tempfile
from pathlib import Path

import click

import nccl_supervisor

_PACKAGE = "nccl_supervisor"
_WRAPPER = "with-ncclext"
# A script, since a pod's `env` can only replace the image's PYTHONPATH. It finds the files beside itself, because
# another container may mount them elsewhere. Only builtins: the image may have little more than a shell.
_SCRIPT = """\
#!/bin/sh
# Runs a command with ncclext first on its PYTHONPATH. Written by `supervisor export`.
if [ "$#" -eq 0 ]; then
  echo "usage: $0 COMMAND [ARGS]" >&2
  exit 2
fi
case $0 in
  */*) ncclext_home=$(CDPATH='' cd -- "${0%/*}/" && pwd) || exit ;;
  *) ncclext_home=$PWD ;;
esac
export PYTHONPATH="$ncclext_home/nccl_supervisor/ncclext/boot${PYTHONPATH:+:$PYTHONPATH}"
if [ -n "${NCCL_SUPERVISOR_SOCKET:-}" ] && command -v python3 >/dev/null; then
  exec python3 -I -S "$ncclext_home/nccl_supervisor/ncclext/hold.py" "$NCCL_SUPERVISOR_SOCKET.presence" "$@"
fi
exec "$@"
"""


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def export(folder: Path) -> None:
    """Copy what workers need into DIR, so that a training image needs no rebuild.

    \b
    Example:
      supervisor export /opt/ncclext
      /opt/ncclext/with-ncclext torchrun --nproc-per-node=8 train.py
    """
    folder = Path(os.path.expanduser(folder)).absolute()
    if ":" in str(folder):
        raise click.UsageError(f"cannot export to {folder}: PYTHONPATH cannot hold a colon. Give another folder.")
    try:
        # An earlier export is replaced, and an installed package or a checkout must never be taken for one.
        if _holds_more_than_an_export(folder / _PACKAGE):
            raise click.UsageError(f"cannot export to {folder}: its {_PACKAGE} is not an export. Give another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        # Whole files or none: an init container that is killed half-way is run again on the same volume.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as name:
            draft = Path(name)
            _write(draft)
            if (folder / _PACKAGE).exists():
                (folder / _PACKAGE).rename(draft / "replaced")
            for part in (_PACKAGE, _WRAPPER):
                (draft / part).replace(folder / part)
    except OSError as error:
        raise click.UsageError(f"cannot export to {folder}: {error.strerror}. Give a writable folder.") from None
    click.echo(f"supervisor: exported ncclext. Start the launcher with {shlex.quote(str(folder / _WRAPPER))}", err=True)


def _holds_more_than_an_export(package: Path) -> bool:
    return any(path.name not in ("__init__.py", "__pycache__", "ncclext") for path in package.glob("*"))


def _write(folder: Path) -> None:
    source = Path(nccl_supervisor.__file__).parent
    for path in (source / "__init__.py", *(source / "ncclext").rglob("*.py")):
        copy = folder / _PACKAGE / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    (folder / _WRAPPER).write_text(_SCRIPT)
    for path in folder.rglob("*"):  # Whatever our umask: the trainer may be another user.
        path.chmod(0o644 if path.suffix == ".py" else 0o755)
