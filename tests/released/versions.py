"""One version of tensord: its sources and its programs."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness import Client
from harness.checks import WAIT
from harness.cluster import PATIENT

BOTH_WAYS = [("old", "new"), ("new", "old")]


def run(*argv, timeout=WAIT, **options):
    """Returns the output of a command that must succeed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(list(map(str, argv)), text=True, timeout=timeout, **pipes, **options)
    assert result.returncode == 0, result.stdout[-12000:]
    return result.stdout


@dataclass(frozen=True)
class Version:
    source: Path
    build: Path

    @property
    def header(self):
        return self.source / "client/lib/tensord.h"

    def daemon(self, cluster, settings=None, on=0, **options):
        """A daemon of this version. Its `client()` and `ctl()` are of this version too."""
        return cluster.daemon({**PATIENT, **(settings or {})}, on, build=self.build, **options)

    def client_of(self, daemon):
        """A client of this version, whatever the daemon's."""
        daemon.clients.append(client := Client(daemon.host.with_build(self.build)))
        return client.connect(daemon.socket)

    def compile(self, output, *arguments):
        """Builds on this version's header. LD_LIBRARY_PATH then chooses the library."""
        flags = ["-std=gnu11", "-D_GNU_SOURCE", f"-I{self.header.parent}", f"-L{self.build}"]
        run("cc", *flags, "-o", output, *arguments, "-ltensord")
        return output

    @property
    def library(self):
        """The environment in which a C program loads this version's library."""
        return {"LD_LIBRARY_PATH": str(self.build)}

    @property
    def package(self):
        """The environment in which Python imports this version's package."""
        return {"PYTHONPATH": str(self.build / "python")}
