"""Loads ncclext into a worker. The agent puts this folder first on PYTHONPATH.

It may run in any Python, with or without our package installed, and must never stop the script.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_IS_STANDBY = "NCCL_SUPERVISOR_STANDBY_FD" in os.environ
_OLDEST_PYTHON = (3, 10)


def _step_aside() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]


def _restore_users_path() -> None:
    """The script sees the variable as its user set it. A child that inherits the environment loads this file too."""
    given = os.environ.get("PYTHONPATH", "")
    entries = [entry for entry in given.split(os.pathsep) if entry != _HERE]
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    else:
        os.environ.pop("PYTHONPATH", None)
    os.putenv("PYTHONPATH", given)


def _load(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    environment = dict(os.environ)
    if "NCCL_SUPERVISOR_ATTEMPT" in environment or _IS_STANDBY:
        _restore_users_path()
    if "NCCL_SUPERVISOR_CLAIM" in environment and sys.version_info < _OLDEST_PYTHON:
        return  # A tool that a rank runs, maybe to read its output. If it is the trainer, the agent says so.
    # By its location: the worker's Python may have another version of the package, or none.
    package = os.path.dirname(os.path.dirname(_HERE))
    _load(importlib.util.spec_from_file_location("nccl_supervisor", os.path.join(package, "__init__.py")))
    importlib.import_module("nccl_supervisor.ncclext.start").start(environment)


_step_aside()
try:
    _start()
except Exception as error:
    sys.stderr.write(f"supervisor: process {os.getpid()} runs unwatched: {error!r}\n")
if _IS_STANDBY and "NCCL_SUPERVISOR_ATTEMPT" not in os.environ:
    os._exit(1)  # It was never released, so its script would run beside the rank's.
_load(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # The user's own, which this file hides.
