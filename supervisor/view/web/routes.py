"""What is served at which path, and who may read it. Every route is a GET: nothing here changes a job."""

from __future__ import annotations

import asyncio
import hmac
import json
import traceback
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.typedefs import Handler

from nccl_supervisor.supervisor.server.jobs import Jobs
from nccl_supervisor.supervisor.view.web import metrics, views
from nccl_supervisor.supervisor.view.web.board import Board, Entry
from nccl_supervisor.supervisor.view.web.evidence import evidence

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With trusted types required and none allowed, the browser itself refuses to parse a string as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Server": "nccl-supervisor",
}


def application(jobs: Jobs, token: str, warn: Callable[[str], None]) -> web.Application:
    site, app = _Site(jobs, token, warn), web.Application()
    # Read now, so that no request waits for a disk, and no path from a request is ever opened.
    for path in _STATIC.iterdir():
        if path.suffix in _TYPES:
            app.router.add_get("/" if path.name == "index.html" else f"/{path.name}", _fixed(path.read_bytes(), path))
    app.router.add_get("/healthz", _healthz)
    guarded = {
        "/metrics": site.metrics,
        "/api/jobs": site.jobs,
        "/api/job": site.job,
        "/api/rank": site.rank,
        "/api/evidence": site.evidence,
    }
    for route, handler in guarded.items():
        app.router.add_get(route, site.guard(handler))
    app.on_response_prepare.append(_add_headers)
    return app


def _fixed(body: bytes, path: Path) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=_TYPES[path.suffix], charset="utf-8")

    return handle


async def _healthz(_: web.Request) -> web.Response:
    """It runs on the supervisor's own event loop, so an answer shows that this turns."""
    return web.Response(text="ok\n")


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


class _Site:
    """The handlers of the routes that need the token, and the board that they read."""

    def __init__(self, jobs: Jobs, token: str, warn: Callable[[str], None]) -> None:
        self._jobs = jobs
        self._board = Board(jobs)
        self._credential = f"Bearer {token}".encode()
        self._warn = warn
        self._has_warned = False
        self._details: WeakKeyDictionary[Entry, str] = WeakKeyDictionary()

    def guard(self, handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, self._credential):
                raise web.HTTPUnauthorized(
                    text="the token is wrong or missing\n", headers={"WWW-Authenticate": "Bearer"}
                )
            try:
                return await handler(request)
            except web.HTTPException:
                raise
            except Exception:
                if not self._has_warned:
                    self._has_warned = True
                    self._warn(f"a bug in --http; training goes on. Please report this:\n{traceback.format_exc()}")
                raise

        return handle

    async def metrics(self, _: web.Request) -> web.Response:
        # Hundreds of jobs take a tenth of a second to write out. Entries never change, so a thread may read them.
        body = await asyncio.to_thread(metrics.exposition, await self._board.entries())
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def jobs(self, _: web.Request) -> web.Response:
        jobs = [views.overview(job) for job in await self._board.entries()]
        return web.json_response({"jobs": jobs, "first_command": views.first_command(self._jobs.address)})

    async def job(self, request: web.Request) -> web.Response:
        job = await self._find(request)
        if job not in self._details:
            self._details[job] = json.dumps(views.details(job), separators=(",", ":"))
        return web.json_response(text=self._details[job])

    async def rank(self, request: web.Request) -> web.Response:
        ranks, number = (await self._find(request)).report.ranks, _rank_number(request)
        if number >= len(ranks):
            raise web.HTTPNotFound(text="no such rank\n")
        return web.json_response(views.rank(ranks[number]))

    async def evidence(self, request: web.Request) -> web.Response:
        number = _rank_number(request)
        for incident in (await self._find(request)).report.incidents:
            if views.incident_key(incident) == request.query.get("incident"):
                for seen in incident.evidence.ranks:
                    if seen.rank == number:
                        return web.json_response(evidence(seen))
        raise web.HTTPNotFound(text="no such evidence\n")

    async def _find(self, request: web.Request) -> Entry:
        for job in await self._board.entries():
            if job.report.id == request.query.get("id"):
                return job
        raise web.HTTPNotFound(text="no such job\n")


def _rank_number(request: web.Request) -> int:
    text = request.query.get("rank", "")
    if not (text.isdecimal() and len(text) < 10):
        raise web.HTTPBadRequest(text="give a rank's number\n")
    return int(text)
