"""The token and the certificates, and the flags that name them."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import ssl
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.supervisor.cli.flags.values import our_flag

TOKEN_VARIABLE = "NCCL_SUPERVISOR_TOKEN"
_TOKEN = re.compile(r"[!-~]{1,1024}")

TOKEN_FILE = our_flag("token-file", f"The token for calls over TCP. It wins over {TOKEN_VARIABLE}.", metavar="FILE")
CLIENT_FLAGS = [
    our_flag("supervisor", "The supervisor's address, if it is not this job's own.", metavar="HOST:PORT"),
    TOKEN_FILE,
    our_flag("tls-ca", "Use TLS, and trust the certificates in this file.", metavar="FILE"),
]
SERVER_FLAGS = [
    our_flag("tls-cert", "Serve TLS with this certificate chain.", metavar="FILE"),
    our_flag("tls-key", "Its private key.", metavar="FILE"),
]


def token(flags: Mapping[str, Any], *, create: bool) -> str:
    if flags["token_file"]:
        source, text = f"{flags['token_file']} (--token-file)", _read("--token-file", flags["token_file"])
    elif os.environ.get(TOKEN_VARIABLE):
        source, text = TOKEN_VARIABLE, os.fsencode(os.environ[TOKEN_VARIABLE])
    else:
        path = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "nccl-supervisor" / "token"
        if not os.path.exists(path):
            if not create:
                return ""
            _create(path)
        source, text = str(path), _read("--token-file", path)
    # An editor on Windows may have added a byte order mark, and any editor a newline.
    found = text.decode("utf-8-sig", errors="replace").strip()
    if not _TOKEN.fullmatch(found):
        raise click.UsageError(f"the token in {source} must be one word of ASCII. Try: openssl rand -hex 32")
    return found


def environment_without_token() -> dict[str, str]:
    """Scripts log their environment, and have no use for it."""
    return {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}


def endpoint(target: str, flags: Mapping[str, Any], *, create_token: bool = False) -> Endpoint:
    authority = _read("--tls-ca", flags["tls_ca"]) if flags["tls_ca"] else None
    if authority is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(flags["tls_ca"])
        except ssl.SSLError:
            raise click.UsageError(f"--tls-ca: {flags['tls_ca']} holds no certificate. Give a PEM file.") from None
    return Endpoint(target, token(flags, create=create_token), authority)


def key_and_chain(flags: Mapping[str, Any]) -> tuple[bytes, bytes] | None:
    if not (flags["tls_cert"] or flags["tls_key"]):
        return None
    if not (flags["tls_cert"] and flags["tls_key"]):
        raise click.UsageError("--tls-cert and --tls-key go together. Give both.")
    pair = _read("--tls-key", flags["tls_key"]), _read("--tls-cert", flags["tls_cert"])
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(flags["tls_cert"], flags["tls_key"], password=b"")
    except ssl.SSLError:
        raise click.UsageError(
            "--tls-cert and --tls-key do not fit. Give a PEM certificate and its unencrypted key."
        ) from None
    return pair


def _read(flag: str, path: str | Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1 << 20)
    except OSError as error:
        raise click.UsageError(f"cannot read {path}: {error.strerror}. Give {flag} a readable file.") from None


def _create(path: Path) -> None:
    """Nodes that share a home may all get here at once. The first link wins, and none sees a half-written file."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
            draft.write(f"{secrets.token_hex(32)}\n")
            draft.flush()
            os.link(draft.name, path)
    except OSError as error:
        raise click.UsageError(f"cannot make a token in {path}: {error.strerror}. Set {TOKEN_VARIABLE}.") from None
