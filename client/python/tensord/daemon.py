"""A daemon of a job's own: no root, no configuration, a free port, and the job's lifetime."""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from .client import Client, connect
from .errors import UnavailableError

_START_TIMEOUT = 60.0
_STOP_TIMEOUT = 30.0
_SOCKET_DIRECTORY_MAX = 70  # a socket's path holds 107 bytes

_running: weakref.WeakSet[Daemon] = weakref.WeakSet()


def program(name: str) -> Path:
    """The `tensord` or `tensorctl` that came with this package."""
    return Path(__file__).parent / "bin" / name


def _stop(process: subprocess.Popen[bytes], lifeline: IO[bytes], directory: str) -> None:
    process.terminate()
    try:
        process.wait(_STOP_TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    lifeline.close()
    shutil.rmtree(directory, ignore_errors=True)


def _spawn(
    command: list[str], log: IO[Any] | int | None
) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    """The kernel sends the process SIGTERM once the returned pipe closes, as at our own death.

    PR_SET_PDEATHSIG would fire when the calling thread ends. The new session keeps a terminal's
    Ctrl-C from stopping the daemon before the job has cleaned up.
    """
    watched, held = os.pipe()
    lifeline = os.fdopen(held, "wb")
    try:
        process = subprocess.Popen(command, stdin=watched, stderr=log, start_new_session=True)
        fcntl.fcntl(watched, fcntl.F_SETOWN, process.pid)
        fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGTERM)
        fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
    finally:
        os.close(watched)
    return process, lifeline


class Daemon:
    """A running private daemon. See `private_daemon`."""

    def __init__(self, settings: Mapping[str, object], log: IO[Any] | int | None) -> None:
        parent = tempfile.gettempdir()
        short = parent if len(os.fsencode(parent)) <= _SOCKET_DIRECTORY_MAX else "/tmp"
        directory = tempfile.mkdtemp(prefix="tensord-", dir=short)
        settings = {"daemon.socket": os.path.join(directory, "socket"), **settings}
        self.socket = str(settings["daemon.socket"])
        command = [str(program("tensord")), "--config", os.devnull]
        for key, value in settings.items():
            text = ("yes" if value else "no") if isinstance(value, bool) else value
            command += ["--set", f"{key}={text}"]
        self._process, self._lifeline = _spawn(command, log)
        self._finalizer = weakref.finalize(self, _stop, self._process, self._lifeline, directory)
        self.pid = self._process.pid
        _running.add(self)
        try:
            self.address = self._await_address()
        except BaseException:
            self.stop()
            raise

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def connect(self, **options: Any) -> Client:
        """`tensord.connect`, to this daemon, which then runs at least as long as the client."""
        client = connect(self.socket, **options)
        weakref.finalize(client, id, self)
        return client

    def stop(self) -> None:
        """Lets transfers drain, and waits for the daemon's end."""
        self._finalizer()

    def _await_address(self) -> str:
        deadline = time.monotonic() + _START_TIMEOUT
        while (code := self._process.poll()) is None:
            try:
                with connect(self.socket, timeout=_START_TIMEOUT) as client:
                    return client.address
            except UnavailableError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.005)
        raise UnavailableError(f"tensord ended with status {code} as it started; its log says why")


def private_daemon(
    listen: str = "127.0.0.1:0",
    *,
    settings: Mapping[str, object] | None = None,
    log: IO[Any] | int | None = None,
) -> Daemon:
    """Starts a daemon that ends with `stop`, with its `with` block, or with this process.

    Port 0 in `listen` is a free one; the result's `address` has it. `settings` are the ini's, as
    `{"limits.memory": "8G"}`. Warnings go to `log`, by default this process's stderr.
    """
    return Daemon({"daemon.listen": listen, "daemon.log_level": "warning", **(settings or {})}, log)


def _disown() -> None:
    """A forked child neither keeps its parent's daemons alive nor stops them."""
    for daemon in _running:
        daemon._finalizer.detach()
        daemon._lifeline.close()


os.register_at_fork(after_in_child=_disown)
