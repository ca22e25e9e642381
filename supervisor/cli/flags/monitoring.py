"""`--http` and `--webhook`, for every command that can host a supervisor."""

from __future__ import annotations

import contextlib
import os
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import click

from nccl_supervisor.supervisor.cli.flags import trust, values
from nccl_supervisor.supervisor.cli.launch.addresses import HostPort

if TYPE_CHECKING:
    from nccl_supervisor.supervisor.server.jobs import Jobs

_WEBHOOK_AT_EXIT_S = 3.0


def _take_webhook(_context: click.Context, _flag: click.Parameter, url: str | None) -> str | None:
    """The URL is a secret, and scripts log their environment. Dropped this early, no child can inherit it."""
    os.environ.pop("NCCL_SUPERVISOR_WEBHOOK", None)
    return url


FLAGS = [
    values.our_flag("http", "Serve the page, /metrics and /healthz here.", metavar="HOST:PORT"),
    values.our_flag("webhook", "Post each incident and the job's end here.", metavar="URL", callback=_take_webhook),
]


@dataclass(frozen=True)
class Monitoring:
    """The checked values of `--http` and `--webhook`, with the page's token and certificate."""

    http: HostPort | None = None
    token: str = field(default="", repr=False)
    tls: ssl.SSLContext | None = None
    webhook: str | None = field(default=None, repr=False)

    @classmethod
    def checked(cls, flags: Mapping[str, Any]) -> Monitoring:
        """`flags` also has those of trust.TOKEN_FILE and trust.SERVER_FLAGS."""
        webhook = _webhook(flags["webhook"]) if flags["webhook"] and not values.is_off(flags["webhook"]) else None
        if not flags["http"] or values.is_off(flags["http"]):
            return cls(webhook=webhook)
        return cls(_address(flags["http"]), trust.token(flags, create=True), _tls(flags), webhook)

    @contextlib.asynccontextmanager
    async def running(self, jobs: Jobs | None, say: Callable[[str], None]) -> AsyncIterator[None]:
        """Enter it before `serving()`, to miss no report. `jobs` is None on a node that hosts no supervisor.

        Raises ListenError if the port cannot be had.
        """
        async with contextlib.AsyncExitStack() as stack:
            given = [name for name, value in (("--http", self.http), ("--webhook", self.webhook)) if value]
            if given and jobs is None:
                say(f"{' and '.join(given)}: no effect here, since this node does not host the supervisor")
            if self.webhook and jobs:
                import asyncio

                from nccl_supervisor.supervisor.view.webhook.announcer import Announcer
                from nccl_supervisor.supervisor.view.webhook.poster import Webhook

                webhook = Webhook(self.webhook, say)
                jobs.listeners.append(Announcer(webhook.post).hear)
                stack.push_async_callback(asyncio.to_thread, webhook.flush, _WEBHOOK_AT_EXIT_S)
            if self.http and jobs:
                from nccl_supervisor.supervisor.view.web.listening import listening  # aiohttp takes 0.35 s to import.
                from nccl_supervisor.supervisor.view.web.routes import application

                site = listening(application(jobs, self.token, say), self.http.host, self.http.port, self.tls)
                bound = HostPort(self.http.host, await stack.enter_async_context(site))
                say(f"the page is at {'https' if self.tls else 'http'}://{bound}/")
            yield


def _address(text: str) -> HostPort:
    address = values.host_port("--http", f"[::]{text}" if text.startswith(":") else text, -1)
    if address.port < 0:
        raise click.UsageError(f"--http={text}: give HOST:PORT, such as localhost:8080, or :8080 for every interface.")
    return address


def _tls(flags: Mapping[str, Any]) -> ssl.SSLContext | None:
    if not trust.key_and_chain(flags):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(flags["tls_cert"], flags["tls_key"])
    return context


def _webhook(url: str) -> str:
    from nccl_supervisor.supervisor.view.webhook.poster import is_valid_url

    if not is_valid_url(url):
        raise click.UsageError(
            "--webhook or NCCL_SUPERVISOR_WEBHOOK: give an http:// or https:// URL, in ASCII and without spaces."
        )
    return url
