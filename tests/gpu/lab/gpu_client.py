"""libtensord on the test driver, steered by a test: client.c is the other end."""

import contextlib
import threading

from harness.client import Client

PROGRAM = "tests/gpu/lab/client"
KINDS = ["device", "managed", "mapped"]
BLANK = 0xB1


class GpuProcess(Client):
    """A tensor is the dict that `memory` gives, with any offset, length, stride and indexes."""

    def __init__(self, daemon, profile="", program=PROGRAM, build=None):
        """`build` has the program, if the daemon's does not."""
        self.host, self.daemon = daemon.host.with_build(build or daemon.host.build), daemon
        env = {
            "LD_LIBRARY_PATH": self.host.program("tests/gpu/lib"),
            "TEST_DRIVER_PROFILE": profile,
        }
        self.process = self.host.spawn([self.host.program(program)], env=env)
        self.lock, self.killed = threading.RLock(), False
        daemon.clients.append(self)
        self.connect(daemon.socket)

    def memory(self, size, seed=0, kind="device", gpu=0):
        return self.call("allocate", size=size, seed=seed, kind=KINDS.index(kind), gpu=gpu)

    def overwrite(self, tensor, value=BLANK):
        self.call("overwrite", value=value, **tensor)

    def digests(self, tensors):
        return [self.call("digest", **tensor)["digest"] for tensor in tensors]

    @contextlib.contextmanager
    def stream_held(self):
        self.call("hold")
        yield
        self.call("hold")

    @contextlib.contextmanager
    def counting(self):
        """Yields a dict that, after the block, has how many copies, exports and flushes it made."""
        growth, before = {}, self.call("control")
        yield growth
        growth.update({k: count - before[k] for k, count in self.call("control").items()})


class Transfer:
    """Lends `sources` at once. Several are a group, which `read` gathers."""

    steps = 0

    def __init__(self, lender, *sources, **options):
        self.lender, self.sources = lender, sources
        self.step = Transfer.steps = Transfer.steps + 1
        self.loan = lender.operate("lend", tensors=sources, step=self.step, **options)

    def start(self, reader, *targets, **options):
        self.reader, self.targets = reader, targets
        peer = "local" if reader.daemon is self.lender.daemon else self.lender.daemon.address
        options = {"peer": peer, "step": self.step, **options}
        self.op = reader.operate("read_into", tensors=targets, **options)
        return self

    def finish(self):
        """Checks the targets, and makes them blank again."""
        self.op.wait()
        found = self.reader.digests(self.targets)
        assert found == self.lender.digests(self.sources), "the bytes differ"
        assert self.loan.released() == "read"
        for target in self.targets:
            self.reader.overwrite(target)

    def read(self, reader, *targets, **options):
        self.start(reader, *targets, **options).finish()
