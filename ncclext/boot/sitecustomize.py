"""Loads ncclext into a worker. The agent puts this folder first on PYTHONPATH.

It may run in any Python, with or without our package installed, and must never stop the script.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _step_aside() -> None:
    """Restore the user's path, so that the worker's children start as if we were not here."""
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != _HERE]
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    else:
        os.environ.pop("PYTHONPATH", None)


def _load(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _attach() -> None:
    # By its location: the worker's Python may have another version of the package, or none.
    package = os.path.dirname(os.path.dirname(_HERE))
    _load(importlib.util.spec_from_file_location("nccl_supervisor", os.path.join(package, "__init__.py")))
    importlib.import_module("nccl_supervisor.ncclext.attach").attach()


_step_aside()
try:
    _attach()
except Exception as error:
    sys.stderr.write(f"supervisor: process {os.getpid()} runs unwatched: {error!r}\n")
_load(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # The user's own, which this file hides.
