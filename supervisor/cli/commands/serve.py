"""`supervisor serve`."""

from __future__ import annotations

import os
import signal
import socket
from pathlib import Path
from typing import Any

import click

from nccl_supervisor.proto.transport import new_id
from nccl_supervisor.supervisor.cli.client import local_jobs
from nccl_supervisor.supervisor.cli.flags import log_level, monitoring, rendezvous, trust, values
from nccl_supervisor.supervisor.cli.launch.addresses import HostPort
from nccl_supervisor.supervisor.server.storage import history

_FLUSH_S = 3.0


@click.command(
    params=[
        values.our_flag(
            "listen",
            "Where to listen.",
            default=f"[::]:{rendezvous.DAEMON_PORT}",
            show_default=True,
            metavar="HOST:PORT",
        ),
        values.our_flag(
            "state-dir", "The folder for the history.  [default: ~/.local/state/nccl-supervisor]", metavar="DIR"
        ),
        trust.TOKEN_FILE,
        *trust.SERVER_FLAGS,
        *monitoring.FLAGS,
        log_level.FLAG,
    ]
)
def serve(listen: str, state_dir: str | None, **flags: Any) -> None:
    """Run one supervisor for many jobs. It can be killed and replaced while they train.

    \b
    Example:
      supervisor serve --listen=[::]:29450 --state-dir=/var/lib/nccl-supervisor
    """
    # The other commands should not pay for these.
    import asyncio

    from nccl_supervisor.agent.runtime.console import Console
    from nccl_supervisor.supervisor.server.jobs import Jobs
    from nccl_supervisor.supervisor.server.serving import ListenError, Port, serving

    address = values.host_port(
        "--listen", f"[::]{listen}" if listen.startswith(":") else listen, rendezvous.DAEMON_PORT
    )
    port = Port(str(address), trust.token(flags, create=True), trust.key_and_chain(flags))
    monitors = monitoring.Monitoring.checked(flags)
    past = history.History(Path(state_dir).absolute() if state_dir else history.default_folder())
    log = Console(2)
    log_level.write_to(log.say)
    jobs = Jobs(past, log.say, log_reports=True)

    async def run(folder: local_jobs.JobFolder) -> int:
        stopped: asyncio.Queue[int] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopped.put_nowait, number)
        local = local_jobs.address(folder.path)
        async with monitors.running(jobs, log.say), serving(jobs, local, port, grace_s=0) as bound:
            everywhere = address.host in ("::", "0.0.0.0")
            jobs.address = str(HostPort(socket.gethostname() if everywhere else address.host, bound))
            secured = " with TLS" if port.tls_key_and_chain else ""
            log.say(f"listening on {HostPort(address.host, bound)}{secured}; history in {past.path}")
            chores = list(map(asyncio.create_task, (folder.keep_in_place(log.say_once), jobs.check_history())))
            signalled = await stopped.get()
            for chore in chores:
                chore.cancel()
            return 128 + signalled

    with local_jobs.JobFolder(new_id(), None) as folder:
        try:
            status = asyncio.new_event_loop().run_until_complete(run(folder))
        except ListenError as error:
            raise click.UsageError(str(error)) from None
    jobs.saver.flush(_FLUSH_S)
    log.say("stopped. Jobs train on, and reconnect when a supervisor listens again.")
    log.flush(_FLUSH_S)
    os._exit(status)  # A thread that is stuck on the disk must not hold up the exit.
