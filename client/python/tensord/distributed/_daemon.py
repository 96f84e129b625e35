"""The daemon that a rank uses: its host's, or else one of its own."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os

from .. import Client, Error, UnavailableError, connect, private_daemon


def client_for(rank: int, spans_hosts: bool) -> tuple[Client, bool]:
    """A client, and whether its daemon ends with this process."""
    return _client(os.getpid(), os.getenv("TENSORD_SOCKET"), f"rank {rank}", spans_hosts)


@functools.cache
def _client(pid: int, socket: str | None, process: str, spans_hosts: bool) -> tuple[Client, bool]:
    """One for all groups of a process. A forked child, with its other `pid`, gets its own."""
    try:
        return connect(process=process, framework="torch"), False
    except UnavailableError:
        if socket:  # the user meant that daemon
            raise
    daemon = private_daemon("0.0.0.0:0" if spans_hosts else "127.0.0.1:0")
    td = daemon.connect(process=process, framework="torch")
    atexit.register(_empty, td)
    return td, True


def _empty(td: Client) -> None:
    """Or the daemon would warn of what it holds as it stops."""
    with contextlib.suppress(Error):
        td.clear("")
