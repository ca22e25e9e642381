"""torchrun's flags, and what they mean here."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from nccl_supervisor.agent.devices import count_workers
from nccl_supervisor.agent.launch import Launch, LogSettings, Streams
from nccl_supervisor.supervisor.cli import values

MAX_WORKERS = 256
_STATIC_PORT = 29500


def _flag(name: str, text: str, *, short: str | None = None, **settings: Any) -> click.Option:
    variable = f"PET_{name.upper().replace('-', '_')}"
    settings.setdefault("envvar", variable)
    settings.setdefault("show_default", bool(settings.get("default")))
    return click.Option([*filter(None, [short]), f"--{name}"], help=text, **settings)


FLAGS = [
    _flag("nnodes", "Number of nodes. Only 1 is supported so far.", default="1:1", metavar="N"),
    _flag("nproc-per-node", "Workers on this node: a number, gpu, cpu or auto.", default="1", metavar="N"),
    _flag("max-restarts", "How often the job may be restarted.", type=values.Count(0, 10**9), default=0, metavar="N"),
    _flag("standalone", "Use a free port and a new run id, whatever the rendezvous flags say.", is_flag=True),
    _flag("rdzv-backend", "static, or any other for a free port.", default="static", metavar="NAME"),
    _flag("rdzv-endpoint", "With the static backend, where the store listens.", default="", metavar="HOST:PORT"),
    _flag("rdzv-id", "The run id, and the job's name unless --job gives one.", default="none", metavar="ID"),
    _flag("node-rank", "This node's number, with the static backend.", type=int, default=0, metavar="N"),
    _flag("master-addr", "The store's address, with --master-port.", default="127.0.0.1", metavar="HOST"),
    _flag("master-port", "The store's port. A free one by default.", type=values.Count(0, 65535), metavar="PORT"),
    _flag("local-addr", "The store's address when its port is a free one.", metavar="HOST"),
    _flag("role", "The workers' ROLE_NAME, and their prefix under --tee.", default="default", metavar="NAME"),
    _flag("module", "Run SCRIPT as `python -m` would.", short="-m", is_flag=True),
    _flag("no-python", "Run SCRIPT as a program.", is_flag=True),
    _flag("run-path", "Run SCRIPT with Python, whatever -m and --no-python say.", is_flag=True),
    _flag("virtual-local-rank", "Show each worker one GPU, and set LOCAL_RANK to 0.", is_flag=True),
    _flag("log-dir", "The folder for log files.", metavar="DIR"),
    _flag("redirects", "Send to files: 1 stdout, 2 stderr, 3 both, or 0:1,1:2.", short="-r", default="0", metavar="N"),
    _flag("tee", "Like --redirects, but also to the console.", short="-t", default="0", metavar="N"),
    _flag("local-ranks-filter", "Show only these local ranks on the console.", default="", metavar="RANKS"),
    _flag(
        "duplicate-stdout-filters", "Copy teed lines with one of these texts to a file.", default="", metavar="TEXTS"
    ),
    _flag("duplicate-stderr-filters", "The same for stderr.", default="", metavar="TEXTS"),
    _flag("signals-to-handle", "Signals that stop the job.", default="SIGTERM,SIGINT,SIGHUP,SIGQUIT", metavar="NAMES"),
    _flag(
        "shutdown-timeout",
        "Time for workers to save before they are killed.",
        type=values.Duration(allow_zero=True),
        default=30,
        envvar=["PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"],
    ),
    _flag("rdzv-conf", "No effect.", default="", metavar="PAIRS"),
    _flag("monitor-interval", "No effect.", type=float, metavar="SECONDS"),
    _flag("start-method", "No effect.", type=click.Choice(["spawn", "fork", "forkserver"]), metavar="NAME"),
    _flag("event-log-handler", "No effect.", metavar="NAME"),
    _flag("logs-specs", "No effect.", envvar=None, metavar="NAME"),
    _flag("numa-binding", "No effect.", envvar=None, metavar="MODE"),
]

_WITHOUT_EFFECT = {
    "rdzv_conf": "one node needs no rendezvous",
    "monitor_interval": "workers are watched by events, not at an interval",
    "start_method": "every worker is a new process",
    "event_log_handler": "use --report or `supervisor incidents`",
    "logs_specs": "logs have torchrun's default layout",
    "numa_binding": "to bind workers, run them through numactl with --no-python",
}


def spelling(token: str) -> str:
    """torchrun takes underscores, and any prefix that fits just one flag."""
    dashed = token.replace("_", "-")
    names = [option[2:] for flag in FLAGS for option in flag.opts if option.startswith("--")]
    fitting = [name for name in names if name.startswith(dashed)]
    return fitting[0] if len(fitting) == 1 and len(dashed) > 1 else dashed


def remarks(flags: Mapping[str, Any]) -> Iterator[str]:
    """A line for each flag that was given and cannot apply."""
    for name, reason in _WITHOUT_EFFECT.items():
        if flags[name] not in (None, "", "null", "default"):
            yield f"--{name.replace('_', '-')} has no effect: {reason}"
    if flags["run_path"]:
        yield "--run-path runs the script in a new Python, like any other"
    if flags["rdzv_backend"] not in ("static", "c10d") and not flags["standalone"]:
        yield f"--rdzv-backend={flags['rdzv_backend']} is not used: one node needs no rendezvous"
    if not _is_static(flags):
        given = {"--master-port": flags["master_port"] is not None, "--node-rank": flags["node_rank"] != 0}
        given["--master-addr"] = flags["master_addr"] != "127.0.0.1"
        for name in filter(given.get, given):
            yield f"{name} has no effect: it needs the static rendezvous, with --master-port and no --standalone"
    if (flags["duplicate_stdout_filters"] or flags["duplicate_stderr_filters"]) and flags["tee"] == "0":
        yield "--duplicate-stdout-filters and --duplicate-stderr-filters have no effect without --tee"


def launch(flags: Mapping[str, Any], script: str, arguments: Sequence[str]) -> Launch:
    if values.node_range(flags["nnodes"]) != (1, 1):
        raise click.UsageError(f"--nnodes={flags['nnodes']}: this release runs a job on one node. Use --nnodes=1.")
    command = [*_interpreter(flags, script), script, *arguments]
    host, port = _store_address(flags)
    workers = _workers(flags["nproc_per_node"])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if flags["virtual_local_rank"] and visible and len(visible.split(",")) < workers:
        raise click.UsageError(
            f"--virtual-local-rank needs a GPU for each of {workers} workers, and CUDA_VISIBLE_DEVICES is {visible}. "
            "Lower --nproc-per-node."
        )
    new_id = flags["standalone"] or (flags["rdzv_backend"] == "static" and not _is_static(flags))
    return Launch(
        command=command,
        environment=dict(os.environ),
        workers=workers,
        run_id=str(uuid.uuid4()) if new_id else flags["rdzv_id"] or str(uuid.uuid4()),
        role=flags["role"],
        virtual_local_rank=flags["virtual_local_rank"],
        signals_to_handle=flags["signals_to_handle"],
        store_host=host,
        store_port=port,
        logs=LogSettings(
            folder=Path(flags["log_dir"]) if flags["log_dir"] else None,
            redirects=values.streams_by_rank("--redirects", flags["redirects"], workers),
            tee=values.streams_by_rank("--tee", flags["tee"], workers),
            shown_ranks=values.local_ranks(flags["local_ranks_filter"]),
            duplicate_filters={
                Streams.STDOUT: values.filters(flags["duplicate_stdout_filters"]),
                Streams.STDERR: values.filters(flags["duplicate_stderr_filters"]),
            },
        ),
    )


def _is_static(flags: Mapping[str, Any]) -> bool:
    """With no port named, torchrun too takes a free one on a single node."""
    has_port = bool(flags["rdzv_endpoint"]) or flags["master_port"] is not None
    return flags["rdzv_backend"] == "static" and has_port and not flags["standalone"]


def _store_address(flags: Mapping[str, Any]) -> tuple[str | None, int]:
    named = values.endpoint(flags["rdzv_endpoint"]) if flags["rdzv_endpoint"] and not flags["standalone"] else None
    if not _is_static(flags):
        return flags["local_addr"] and flags["local_addr"].strip("[]"), 0
    if flags["node_rank"]:
        raise click.UsageError(f"--node-rank={flags['node_rank']} does not fit a job of one node. Use --node-rank=0.")
    if named:
        return named[0], _STATIC_PORT if named[1] is None else named[1]
    return flags["master_addr"].strip("[]"), flags["master_port"]


def _workers(text: str) -> int:
    workers = count_workers(text) if text.isidentifier() else int(text) if text.strip().isdecimal() else 0
    if not 1 <= workers <= MAX_WORKERS:
        raise click.UsageError(f"--nproc-per-node={text}: give a number from 1 to {MAX_WORKERS}, or gpu, cpu or auto.")
    return workers


def _interpreter(flags: Mapping[str, Any], script: str) -> list[str]:
    """What comes before the script on the command line. Checks that there is something to run."""
    module, no_python = (flags[name] and not flags["run_path"] for name in ("module", "no_python"))
    if module and no_python:
        raise click.UsageError("-m and --no-python exclude each other. Drop one.")
    if no_python:
        if not shutil.which(script):
            raise click.UsageError(f"cannot run {script}: no such program. Give its path, and make it executable.")
        return []
    python = os.environ.get("PYTHON_EXEC") or sys.executable
    if not shutil.which(python):
        raise click.UsageError(f"cannot run PYTHON_EXEC={python}: no such program. Correct or unset the variable.")
    if module:
        if python == sys.executable and not _is_importable(script.partition(".")[0]):
            raise click.UsageError(
                f"cannot find the module {script}. Install it, or start from the folder that has it."
            )
        return [python, "-u", "-m"]
    if not os.access(script, os.R_OK):
        cause = "permission denied" if os.path.exists(script) else "no such file"
        raise click.UsageError(f"cannot read the script {script}: {cause}. Check the path, or use -m for a module.")
    return [python, "-u"]


def _is_importable(name: str) -> bool:
    in_this_folder = importlib.machinery.PathFinder.find_spec(name, [os.getcwd()])
    return bool(name and (in_this_folder or name in sys.modules or importlib.util.find_spec(name)))
