"""The commands that pip installs: tensord, tensorctl and tensord-run."""

from __future__ import annotations

import argparse
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping

from .daemon import KEY_VARIABLE, private_daemon, program
from .errors import Error


def _become(name: str) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execv(program(name), [name, *sys.argv[1:]])


def tensord() -> None:
    _become("tensord")


def tensorctl() -> None:
    _become("tensorctl")


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not SECTION.KEY=VALUE")
    return key, value


def spans_hosts(command: list[str], environment: Mapping[str, str]) -> bool:
    """Whether the job has other hosts, going by torchrun's and Slurm's counts, or a shared key."""
    counts = re.findall(r"--nnodes[ =](\S+)", " ".join(command))
    counts += [environment.get(name, "") for name in ("PET_NNODES", "SLURM_NNODES")]
    most = (count.rpartition(":")[2] for count in counts)  # an elastic job has MIN:MAX
    return bool(environment.get(KEY_VARIABLE)) or any(each not in ("", "1") for each in most)


def _parse_run() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tensord-run",
        description="Runs a command with a private daemon, which TENSORD_SOCKET and "
        "TENSORD_ADDRESS name, and exits with the command's status.",
    )
    parser.add_argument(
        "--listen",
        metavar="ADDRESS",
        help="default: a free port; on every address for a job on several hosts, else on loopback",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=_setting,
        metavar="SECTION.KEY=VALUE",
        help="a setting of the daemon",
    )
    parser.add_argument(
        "--trusted-network",
        dest="set",
        action="append_const",
        const=("tcp.encrypt", "no"),
        help="send tensors over TCP in the clear, which takes less CPU; give it on all hosts",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="and its arguments")
    options = parser.parse_args()
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("a command is needed")
    if not options.listen:
        options.listen = "0.0.0.0:0" if spans_hosts(options.command, os.environ) else "127.0.0.1:0"
    return options


def run() -> int:
    options = _parse_run()
    try:
        with private_daemon(options.listen, settings=dict(options.set)) as daemon:
            names = {"TENSORD_SOCKET": daemon.socket, "TENSORD_ADDRESS": daemon.address}
            job = subprocess.Popen(options.command, env=os.environ | names)
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal tells the job itself
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(number, lambda received, _: job.send_signal(received))
            status = job.wait()
    except Error as error:
        print(f"tensord-run: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"tensord-run: cannot run {error.filename}: {error.strerror}", file=sys.stderr)
        return 127
    return status if status >= 0 else 128 - status
