"""A client that speaks the GPU part of proto/local.proto itself. Memfds stand in for its GPU."""

import json
import struct
import time
import zlib
from types import SimpleNamespace

from lab.machine import PATIENCE

from harness import raw_agent
from harness.checks import KIB, MIB, WAIT, Failure
from harness.client import MODES, STATUSES
from harness.cluster import PATIENT
from harness.raw import bytes_meta, messages, request

MOMENT = 0.005
GPU = "0000:fe:1f.7"  # in no host's sysfs
PROOF_BYTES, SLOT_BYTES = 2 * MIB, 64 * KIB


def direct_daemon(lab, on=0, settings=None, fault=None, faulty_device=None, **options):
    """Has gpu.direct = yes, and takes memfds for dma-bufs. tests/lab/dmabuf has the faults."""
    shim = lab.hosts[on].program("tests/lab/libdmabuf-shim.so")
    env = {
        "LD_PRELOAD": f"{shim} {lab.env.get('LD_PRELOAD', '')}",
        "DMABUF_FAULT": fault,
        "DMABUF_FAULTY_DEVICE": faulty_device,
    }
    return lab.daemon({**PATIENT, "gpu.direct": "yes", **(settings or {})}, on, env=env, **options)


def direct_pair(lab, settings=None, **options):
    return tuple(direct_daemon(lab, on, settings, **options) for on in (0, 1))


def staged(daemon):
    """How many transfers it has staged, for each reason that has any."""
    rows = daemon.status()["gpu"]["staged"]
    return {row["reason"]: row["transfers"] for row in rows if row["transfers"]}


def proof_pattern(seed, slot):
    words = range(slot * SLOT_BYTES // 8, (slot + 1) * SLOT_BYTES // 8)
    return b"".join(struct.pack("<Q", (seed + i * 0x9E3779B97F4A7C15) % (1 << 64)) for i in words)


def piece(offset, length, stride=0, count=0, indexes=()):
    return messages()["pb.Range"](
        offset=offset, length=length, stride=stride, count=count, indexes=indexes
    )


def size_of(ranges):
    return sum(each.length * (len(each.indexes) or each.count or 1) for each in ranges)


def listed(ranges):
    return [[r.offset, r.length, r.stride, r.count, list(r.indexes)] for r in ranges]


class GpuClient:
    """`fetches` are the events that it has yet to answer, and `asked` all that it has had."""

    def __init__(self, daemon):
        self.daemon, host = daemon, daemon.host
        if "raw_agent" not in vars(host):
            host.raw_agent = host.spawn(["python3", "-IS", raw_agent.__file__])
        self.socket = self.remote("connect", daemon.socket)
        self.held = [self.socket]
        self.last_id = 0
        self.answers, self.releases, self.loans = {}, {}, {}
        self.fetches, self.asked = [], []
        self.supplied, self.spare = {}, []
        daemon.clients.append(self)
        self.welcome = self.call(greeting={"version": 1, "process": b"gpu-client"}).welcome

    def remote(self, *call):
        self.daemon.host.raw_agent.write(json.dumps(call).encode() + b"\n")
        return json.loads(self.daemon.host.raw_agent.readline(PATIENCE))

    def close(self):
        self.remote("close", self.held)
        self.held = []

    def start(self, descriptors=(), **fields):
        self.last_id += 1
        self.remote("send", self.socket, request(id=self.last_id, **fields).hex(), descriptors)
        return self.last_id

    def listen(self, timeout=MOMENT):
        """Takes in the events that have come, and waits that long for the first."""
        while frame := self.remote("frame", self.socket, timeout):
            event, timeout = messages()["pb.Event"].FromString(bytes.fromhex(frame)), 0
            if event.HasField("fetch"):
                self.fetches.append(event)
                self.asked.append(event.fetch.selection)
            elif event.HasField("released"):
                self.releases[event.id] = event.released.reason
            else:
                self.answers[event.id] = event
                if buffer := self.supplied.pop(event.id, None):
                    assert event.done.code == 0, event
                    self.spare.append(buffer)

    def until(self, condition, lenders=()):
        """Listens until the condition holds. Meanwhile `lenders` answer every Fetch."""
        deadline = time.monotonic() + WAIT
        while not condition():
            assert time.monotonic() < deadline, f"still waiting after {WAIT} s"
            self.listen()
            for lender in lenders:
                lender.listen(0)
                while lender.fetches:
                    lender.supply(lender.fetches.pop(0))

    def answer(self, number, lenders=()):
        self.until(lambda: number in self.answers, lenders)
        return self.answers[number]

    def result(self, number, lenders=()):
        """Raises Failure for a failed Done."""
        event = self.answer(number, lenders)
        if done := event.done.code and event.done:
            texts = {"message": done.message.decode(), "report": done.report.decode()}
            raise Failure({"status": STATUSES[done.code], **texts})
        return event

    def call(self, descriptors=(), **fields):
        return self.result(self.start(descriptors, **fields))

    def memory(self, size, seed=None):
        self.held.append(self.remote("memfd", size, seed))
        return SimpleNamespace(fd=self.held[-1], size=size, region=len(self.held), client=self)

    def attach(self, memory, gpu=None):
        """With the PCI address of a `gpu`, as a dma-buf."""
        kind = {"kind": 1, "gpu": gpu.encode()} if gpu else {}
        self.call([memory.fd], attach={"region": memory.region, **kind})
        return memory

    def prove(self, gpu=GPU, seed=7):
        """For each slot that an adapter has written, whether it is right."""
        memory = self.attach(self.memory(PROOF_BYTES), gpu)
        self.remote("write", memory.fd, proof_pattern(seed, 0).hex())
        count = self.call(prove={"region": memory.region, "seed": seed}).done.count
        self.call(detach={"region": memory.region})
        return [
            checksum(memory, [piece(slot * SLOT_BYTES, SLOT_BYTES)])
            == zlib.crc32(proof_pattern(seed, slot))
            for slot in range(1, count + 1)
        ]

    def lend(self, name, memory, step=0, ranges=(), annex=0, **fields):
        """Returns the Done, whose id is the loan's."""
        meta = bytes_meta(memory.size - annex)
        self.loans[self.last_id + 1] = memory
        publish = {"meta": meta, "is_on_gpu": True, "ranges": ranges, "annex_bytes": annex}
        return self.call(name=name.encode(), step=step, publish={**publish, **fields})

    def next_fetch(self):
        self.until(lambda: self.fetches)
        return self.fetches.pop(0)

    def supply(self, event, **fields):
        """Answers a Fetch rightly, but for `fields`. Returns the request's id."""
        selection = event.fetch.selection
        if not selection or "code" in fields:
            return self.start(supply={"ticket": event.fetch.ticket, **fields})
        size = size_of(selection)
        buffer = next((each for each in self.spare if each.size >= size), None)
        if buffer:
            self.spare.remove(buffer)
        else:
            buffer = self.attach(self.memory(size))
        self.remote("copy", self.loans[event.id].fd, listed(selection), buffer.fd)
        self.supplied[self.last_id + 1] = buffer
        ranges = [{"region": buffer.region, "length": size}]
        return self.start(supply={"ticket": event.fetch.ticket, "ranges": ranges, **fields})

    def start_receive(self, source, name, into, step=0, mode="read", timeout=WAIT, **fields):
        """`into` is attached memory, or a list of ranges."""
        receive = {
            "peer": b"" if source is self.daemon else source.address.encode(),
            "buffer": into if isinstance(into, list) else [whole(into)],
            "mode": MODES.index(mode),
            "timeout_ns": int(timeout * 1e9),
        }
        return self.start(name=name.encode(), step=step, receive={**receive, **fields})

    def receive(self, source, name, into, lenders=(), **fields):
        return self.result(self.start_receive(source, name, into, **fields), lenders).done

    def cancel(self, number):
        self.call(finish={"target": number, "code": STATUSES.index("CANCELLED")})


def whole(memory):
    return {"region": memory.region, "length": memory.size}


def checksum(memory, ranges=None):
    ranges = ranges or [piece(0, memory.size)]
    return memory.client.remote("checksum", memory.fd, listed(ranges))
