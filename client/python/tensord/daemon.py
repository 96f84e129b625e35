"""A daemon of a job's own: no root, no configuration, a free port, and the job's lifetime."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from .client import Client, connect
from .errors import InvalidArgumentError, UnavailableError

KEY_VARIABLE = "TENSORD_KEY"

_START_TIMEOUT = 60.0
_STOP_TIMEOUT = 30.0
_SOCKET_DIRECTORY_MAX = 70  # a socket's path holds 107 bytes

_running: weakref.WeakSet[Daemon] = weakref.WeakSet()


def program(name: str) -> Path:
    """The `tensord` or `tensorctl` that came with this package."""
    return Path(__file__).parent / "bin" / name


def _stop(process: subprocess.Popen[bytes], folder: str) -> None:
    with process:
        process.terminate()
        try:
            process.wait(_STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)  # a daemon that was killed has left it


def _new_folder_name() -> str:
    """The daemon makes the folder and removes it, so a job that is killed leaves none."""
    parent = tempfile.gettempdir()
    short = parent if len(os.fsencode(parent)) <= _SOCKET_DIRECTORY_MAX else "/tmp"
    return os.path.join(short, f"tensord-{os.urandom(8).hex()}")


def _file_of_key(key: str) -> IO[bytes]:
    """A file without a name, so that the key outlives no job."""
    if not re.fullmatch(r"[0-9a-fA-F]{64}", key):
        raise InvalidArgumentError(
            f"{KEY_VARIABLE} must be 64 hexadecimal digits, as from `openssl rand -hex 32`"
        )
    file = tempfile.TemporaryFile(buffering=0)
    file.write(key.encode())
    return file


class Daemon:
    """A running private daemon. See `private_daemon`."""

    def __init__(self, settings: Mapping[str, object], log: IO[Any] | int | None) -> None:
        folder = _new_folder_name()
        self.socket = str(settings.get("daemon.socket", os.path.join(folder, "socket")))
        command = [str(program("tensord")), "--private", folder, "--config", os.devnull]
        for key, value in settings.items():
            text = ("yes" if value else "no") if isinstance(value, bool) else value
            command += ["--set", f"{key}={text}"]
        with contextlib.ExitStack() as files:
            inherited = []
            if "daemon.key_file" not in settings and (key := os.getenv(KEY_VARIABLE, "").strip()):
                inherited.append(files.enter_context(_file_of_key(key)).fileno())
                command += ["--set", f"daemon.key_file=/proc/self/fd/{inherited[0]}"]
            # The daemon stops when its input closes, as at this process's death. The new session
            # keeps a terminal's Ctrl-C from stopping it before the job has cleaned up.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
                pass_fds=inherited,
            )
        self._finalizer = weakref.finalize(self, _stop, self._process, folder)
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
    `{"limits.memory": "8G"}`. Warnings go to `log`, by default this process's stderr. Without a
    `daemon.key_file`, the cluster key is TENSORD_KEY if that is set, and else the user's own.
    """
    return Daemon({"daemon.listen": listen, "daemon.log_level": "warning", **(settings or {})}, log)


def _disown() -> None:
    """A forked child neither keeps its parent's daemons alive nor stops them."""
    for daemon in _running:
        daemon._finalizer.detach()
        if lifeline := daemon._process.stdin:
            lifeline.close()


os.register_at_fork(after_in_child=_disown)
