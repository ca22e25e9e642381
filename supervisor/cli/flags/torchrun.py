"""torchrun's flags, and what they mean here."""

from __future__ import annotations

import contextlib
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

from nccl_supervisor.agent.launched.devices import count_workers
from nccl_supervisor.agent.launched.launch import Launch, LogSettings, Streams
from nccl_supervisor.proto.timeouts import DEFAULT_SHUTDOWN_TIMEOUT_S
from nccl_supervisor.proto.transport import MAX_RESTARTS, MAX_WORKERS
from nccl_supervisor.supervisor.cli.flags import trust, values
from nccl_supervisor.supervisor.cli.flags.rendezvous import Meeting


def _flag(name: str, text: str, *, short: str | None = None, **settings: Any) -> click.Option:
    variable = f"PET_{name.upper().replace('-', '_')}"
    settings.setdefault("envvar", variable)
    settings.setdefault("show_default", bool(settings.get("default")))
    return values.Setting([*filter(None, [short]), f"--{name}"], help=text, **settings)


def _no_completion(_context: click.Context, _flag: click.Parameter, shell: str | None) -> None:
    if shell:
        raise click.UsageError(f"--print-completion is torchrun's. Run: supervisor completion {shell}")


FLAGS = [
    _flag("nnodes", "Number of nodes, or MIN:MAX.", default="1:1", metavar="N"),
    _flag("nproc-per-node", "Workers on this node: a number, gpu, cpu or auto.", default="1", metavar="N"),
    _flag(
        "max-restarts",
        "How often the job may be restarted.",
        type=values.Count(0, MAX_RESTARTS),
        default=0,
        metavar="N",
    ),
    _flag("standalone", "Use a free port and a new run id, whatever the rendezvous flags say.", is_flag=True),
    _flag("rdzv-backend", "static or c10d.", type=str.lower, default="static", metavar="NAME"),
    _flag("rdzv-endpoint", "Where the nodes meet.", default="", metavar="HOST:PORT"),
    _flag("rdzv-id", "The run id, and the job's name unless --job gives one.", default="none", metavar="ID"),
    _flag("node-rank", "This node's number.  [default: 0 with the static backend]", type=int, metavar="N"),
    _flag("master-addr", "The first node's address, with the static backend.", default="127.0.0.1", metavar="HOST"),
    _flag(
        "master-port",
        "Its port.  [default: 29500; on one node, a free one]",
        type=values.Count(0, 65535),
        metavar="PORT",
    ),
    _flag("local-addr", "The address by which other nodes reach this one.", metavar="HOST"),
    _flag("role", "The workers' ROLE_NAME, and their prefix under --tee.", default="default", metavar="NAME"),
    _flag("module", "Run SCRIPT as `python -m` would.", short="-m", is_flag=True),
    _flag("no-python", "Run SCRIPT as a program.", is_flag=True),
    _flag("run-path", "Run SCRIPT with Python, whatever -m and --no-python say.", is_flag=True),
    _flag("virtual-local-rank", "Show each worker one GPU, and set LOCAL_RANK to 0.", is_flag=True),
    _flag("log-dir", "The folder for log files.", metavar="DIR"),
    _flag("redirects", "Send to files: 1 stdout, 2 stderr, 3 both, or 0:1,1:2.", short="-r", default="0", metavar="N"),
    _flag("tee", "Like --redirects, but also to the console.", short="-t", default="0", metavar="N"),
    _flag("log-line-prefix-template", "The prefix under --tee, such as '${rank}: '.", default="", metavar="TEXT"),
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
        default=DEFAULT_SHUTDOWN_TIMEOUT_S,
        envvar=["PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"],
    ),
    _flag("rdzv-conf", "join_timeout=600,last_call_timeout=30", default="", metavar="PAIRS"),
    _flag("monitor-interval", "No effect.", type=float, metavar="SECONDS"),
    _flag(
        "exit-barrier-timeout",
        "No effect.",
        type=values.Duration(allow_zero=True),
        envvar=["PET_EXIT_BARRIER_TIMEOUT", "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT"],
    ),
    _flag("start-method", "No effect.", type=values.Word("spawn", "fork", "forkserver"), metavar="NAME"),
    _flag("event-log-handler", "No effect.", metavar="NAME"),
    _flag("logs-specs", "No effect.", envvar=None, metavar="NAME"),
    _flag("numa-binding", "No effect.", envvar=None, metavar="MODE"),
    _flag("print-completion", "Use `supervisor completion`.", envvar=None, metavar="SHELL", callback=_no_completion),
]

_WITHOUT_EFFECT = {
    "monitor_interval": "workers are watched by events, not at an interval",
    "exit_barrier_timeout": "a node whose workers have finished stays until the whole job ends",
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
    if (flags["duplicate_stdout_filters"] or flags["duplicate_stderr_filters"]) and flags["tee"] == "0":
        yield "--duplicate-stdout-filters and --duplicate-stderr-filters have no effect without --tee"


def launch(
    flags: Mapping[str, Any], meeting: Meeting, script: str, arguments: Sequence[str], preload: tuple[str, ...]
) -> Launch:
    interpreter = _interpreter(flags, script)
    workers = _workers(flags["nproc_per_node"])
    variable = "HIP_VISIBLE_DEVICES" if os.environ.get("HIP_VISIBLE_DEVICES") else "CUDA_VISIBLE_DEVICES"
    visible = os.environ.get(variable)
    if flags["virtual_local_rank"] and visible and len(visible.split(",")) < workers:
        raise click.UsageError(
            f"--virtual-local-rank needs a GPU for each of {workers} workers, and {variable} is {visible}. "
            "Lower --nproc-per-node."
        )
    return Launch(
        command=[*interpreter, script, *arguments],
        environment=trust.environment_without_token(),
        workers=workers,
        run_id=(meeting.keeps_run_id and flags["rdzv_id"]) or str(uuid.uuid4()),
        role=flags["role"],
        virtual_local_rank=flags["virtual_local_rank"],
        signals_to_handle=",".join(each.name for each in values.signals(flags["signals_to_handle"])),
        store_host=meeting.store_host,
        store_port=meeting.store_port,
        store_is_public=meeting.store_is_public,
        # A program that only wraps Python would run its own lines too early.
        standbys=flags["standby"] != "off" and bool(interpreter) and not _is_script(interpreter[0]),
        standbys_use_gpus=flags["standby"] == "gpu",
        preload=preload,
        logs=LogSettings(
            folder=Path(flags["log_dir"]) if flags["log_dir"] else None,
            redirects=values.streams_by_rank("--redirects", flags["redirects"], workers),
            tee=values.streams_by_rank("--tee", flags["tee"], workers),
            prefix_template=flags["log_line_prefix_template"]
            or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"),
            shown_ranks=values.local_ranks(flags["local_ranks_filter"]),
            duplicate_filters={
                Streams.STDOUT: values.filters(flags["duplicate_stdout_filters"]),
                Streams.STDERR: values.filters(flags["duplicate_stderr_filters"]),
            },
        ),
    )


def _workers(text: str) -> int:
    workers = count_workers(text.lower()) if text.isidentifier() else int(text) if text.strip().isdecimal() else 0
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


def _is_script(program: str) -> bool:
    with contextlib.suppress(OSError), open(shutil.which(program) or program, "rb") as file:
        return file.read(2) == b"#!"
    return True


def _is_importable(name: str) -> bool:
    in_this_folder = importlib.machinery.PathFinder.find_spec(name, [os.getcwd()])
    return bool(name and (in_this_folder or name in sys.modules or importlib.util.find_spec(name)))
