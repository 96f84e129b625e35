"""A process that uses libtensord as told: tests/integration/driver is the other end.

Keyword options are the fields and flags of tensord.h in lower case, such as step=3, readers=2,
lend=True or no_wait=True. Times are in seconds. A failed operation raises Failure.
"""

import json
import math
import threading
from types import SimpleNamespace

from lab.machine import PATIENCE

from harness.checks import WAIT, Failure, assert_no_findings

STATUSES = (
    "OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS "
    "PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED "
    "INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED"
).split()
MODES = "read peek stat decline renew map".split()
RELEASES = [None, *"read declined expired dropped stopped failed unknown".split()]


def encode_field(key, value):
    if isinstance(value, bool):
        return key.upper(), value
    if key in ("timeout", "ttl"):
        return key, int(value * 1e9)
    return key, value


def encode_value(value):
    return value.hex() if isinstance(value, bytes) else value.number


class Memory:
    """Bytes in the driver: a buffer, or what an operation received."""

    def __init__(self, client, kind, number):
        self.client, self.kind, self.number = client, kind, number

    def call(self, command, **fields):
        return self.client.call(command, **{self.kind: self.number}, **fields)

    def read(self, offset=0, length=None):
        return bytes.fromhex(self.call("read", offset=offset, length=length)["data"])

    def difference(self, seed, offset=0, length=None, origin=0):
        """Where it first differs from the pattern from `origin` on, or None. Checks the guards."""
        answer = self.call("check", seed=seed, offset=offset, length=length, origin=origin)
        assert answer["guards"], "something wrote outside the buffer"
        return None if answer["difference"] < 0 else answer["difference"]

    def check(self, seed, **span):
        at = self.difference(seed, **span)
        assert at is None, f"byte {at} is not that of seed {seed}"


class Buffer(Memory):
    def __init__(self, client, number, size):
        super().__init__(client, "buffer", number)
        self.size = size

    def fill(self, seed):
        self.call("fill", seed=seed)
        return self

    def range(self, offset, length, **repeats):
        """For `ranges`. Repeats are count and stride, or indexes and stride."""
        return {"buffer": self, "offset": offset, "length": length, **repeats}

    def punch(self, offset=0, length=None):
        self.call("punch", offset=offset, length=length)

    def free(self):
        self.call("free")


class Op(Memory):
    """Once it has succeeded: dtype, shape, size, received, step, dead, user_data, reference..."""

    def __init__(self, client, answer, seed=None, into=None):
        super().__init__(client, "op", answer["op"])
        self.answer, self.seed, self.into = answer, seed, into

    def __getattr__(self, field):
        if field not in self.answer:
            raise AttributeError(f"{field} is not in {self.answer}")
        return bytes.fromhex(self.answer[field]) if field == "user_data" else self.answer[field]

    def outcome(self, timeout=WAIT):
        """Its status, or None if it has not ended in time."""
        if "status" not in self.answer:
            self.answer = self.call("wait", timeout=timeout)
        return self.answer.get("status")

    def wait(self, timeout=WAIT):
        status = self.outcome(timeout)
        assert status, f"the operation had not ended after {timeout} s"
        if status != "OK":
            raise Failure(self.answer)
        if self.seed is not None:
            assert self.received == self.size
            (self.into or self).check(self.seed, length=self.received)
        return self

    def released(self, timeout=WAIT):
        """Why a lent tensor was released, or None if it has not been."""
        return RELEASES[self.call("released", timeout=timeout)["reason"]]

    def cancel(self):
        self.call("cancel")
        return self

    def finish(self, code="OK", message=None):
        self.client.operate("finish", op=self, code=STATUSES.index(code), message=message).wait()

    def tally(self, count, timeout=WAIT, **expected):
        """Of a start with `count`: how many ended in each way. With seed and size, checks bytes."""
        return self.call("wait_all", count=count, timeout=timeout, **expected)

    def free(self):
        self.call("forget")


class Client:
    def __init__(self, host, wrapper=(), **credentials):
        """`credentials` are user, group and groups, as numbers."""
        self.host = host
        program = host.program("driver", credentials.get("user"))
        self.process = host.spawn([*wrapper, program], **credentials)
        self.lock = threading.RLock()
        self.killed = False

    def call(self, command, **fields):
        given = dict(encode_field(k, v) for k, v in fields.items() if v is not None)
        line = json.dumps({"do": command, **given}, default=encode_value)
        with self.lock:
            self.process.write(line.encode() + b"\n")
            return json.loads(self.process.readline(PATIENCE + fields.get("timeout", 0)))

    def demand(self, command, **fields):
        answer = self.call(command, **fields)
        if answer["status"] != "OK":
            raise Failure(answer)
        return SimpleNamespace(**answer)

    def connect(self, socket, **options):
        """Options: process, space."""
        self.welcome = self.demand("connect", socket=socket, **{"timeout": WAIT, **options})
        return self

    def alloc(self, size, seed=None, kind="shared"):
        """A kind is "shared", "memfd" (a region of its own) or "private"."""
        buffer = Buffer(self, self.demand("alloc", size=size, kind=kind).buffer, size)
        return buffer if seed is None else buffer.fill(seed)

    def operate(self, command, verify=None, **fields):
        answer = self.call(command, **fields)
        if "op" not in answer:
            raise Failure(answer)
        return Op(self, answer, verify, fields.get("buffer"))

    def start_publish(self, name, size=None, seed=1, data=None, buffer=None, **options):
        """Publishes `size` bytes from `seed`, or `data`, a Buffer, or `ranges`.

        The default is uint8[size]. With `count`, steps and seeds both count up.
        """
        if size is None and not options.get("dead"):
            if data is not None or buffer:
                size = buffer.size if buffer else len(data)
            else:
                size = math.prod(options.get("shape", [64]))
        if not options.get("dead"):
            options = {"dtype": "uint8", "shape": [size], **options}
        options = {"async": True, "more": "count" in options, **options}
        op = self.operate(
            "publish", name=name, size=size, seed=seed, data=data, buffer=buffer, **options
        )
        return self.flushed(op, options)

    def start_receive(self, peer, name=None, seed=None, into=None, mode="read", **options):
        """`peer` is a Daemon, a text, or None with `reference`. `seed` checks the bytes."""
        if peer is not None and not isinstance(peer, str):
            peer = "local" if peer.address == self.welcome.address else peer.address
        options = {"async": True, "more": "count" in options, "timeout": WAIT * 0.9, **options}
        op = self.operate(
            "receive", seed, peer=peer, name=name, buffer=into, mode=MODES.index(mode), **options
        )
        return self.flushed(op, options)

    def start_on_hosts(self, command, daemons, name, seed=None, **options):
        """Starts a "pull", or a "gather" of the box at `offset` with `shape` into `buffer`."""
        hosts = [daemon.address for daemon in daemons]
        options = {"async": True, "timeout": WAIT * 0.9, **options}
        return self.operate(command, seed, hosts=hosts, name=name, **options)

    def flushed(self, op, options):
        if options["more"]:
            op.outcome(0)
        return op

    def publish(self, name, size=None, seed=1, **options):
        return self.start_publish(name, size, seed, **{"async": False}, **options).wait()

    def receive(self, peer, name=None, seed=None, **options):
        return self.start_receive(peer, name, seed, **{"async": False}, **options).wait()

    def fail(self, name, code="INTERNAL", message="it broke", **options):
        """With prefix=True, aborts."""
        code = STATUSES.index(code)
        return self.operate("fail", name=name, code=code, message=message, **options).wait()

    def remove(self, name, **options):
        """Drops, or with prefix=True clears. Returns how many went."""
        return self.operate("remove", name=name, **options).wait().count

    def promise(self, prefix, **options):
        return self.operate("promise", name=prefix, **options).wait()

    def query(self, topic, argument=None, **options):
        return self.operate("query", topic=topic, argument=argument, **options).wait().json

    def add_archive(self, path):
        """Returns the number for table=, which goes with handle=."""
        return self.demand("add_archive", path=str(path)).table

    def fork(self):
        """Leaves a child that holds this client's descriptors until `close`."""
        return self.call("fork")["pid"]

    def kill(self):
        self.killed = True
        self.process.kill()

    def close(self):
        self.process.close_stdin()
        try:
            status = self.process.wait()
        finally:
            self.process.kill_group()
        assert_no_findings("a client", self.process.stderr)
        assert status == 0 or self.killed, f"a client ended with {status}: {self.process.stderr}"
