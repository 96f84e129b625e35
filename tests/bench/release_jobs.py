"""This tree beside the last release, on one machine: each has its own daemons and programs."""

from measuring import Job, Target
from programs import Tensord
from rdma_jobs import DEPTH_BY_SIZE, linked_daemons
from tcp_jobs import KIB, MIB, PLAIN, dict_size, torch_ranks

NAMES = "this tree", "release"


def beside_release(name, size, runs, **more):
    return Job(
        name, size, dict(zip(NAMES, runs, strict=True)), [Target(NAMES[0], NAMES[1:], None)], **more
    )


def jobs(hosts, stack):
    """`hosts` are this tree's and the release's."""
    plain = [stack.enter_context(Tensord((host, host), PLAIN)) for host in hosts]
    encrypted = [
        stack.enter_context(Tensord((host, host), {"daemon.transport": "tcp"})) for host in hosts
    ]
    torch = [torch_ranks(each, stack) for each in plain]
    trips = {"is_round_trip": True, "least_count": 200}

    yield beside_release("C round trip", 8, [each.round_trips() for each in plain], **trips)
    pings = [each.job("tensord_ping", call_sites=True) for each in torch]
    yield beside_release("Python round trip", 8, pings, **trips)
    for size, depth in {4 * KIB: 1024, MIB: 8, 256 * MIB: 2}.items():
        for way, ends, flags in (
            ("lent", plain, ()),
            ("copied", plain, ("--copy",)),
            ("TLS", encrypted, ()),
        ):
            streams = [each.stream(size, depth, *flags) for each in ends]
            yield beside_release(f"{way} stream", size, streams, least_count=2 * depth)
    dicts = [each.job("tensord_dict", largest=256 * KIB, lend=False) for each in torch]
    yield beside_release("Python dict", dict_size(256 * KIB), dicts, least_count=2)


def lab_jobs(pairs, stack):
    """Both `pairs` are the same two guests, with this tree's programs and with the release's."""
    ends = [linked_daemons(pair, stack, is_emulated=True) for pair in pairs]
    trips = [each.round_trips() for each in ends]
    yield beside_release("RDMA round trip", 8, trips, is_round_trip=True, least_count=50)
    for size, depth in DEPTH_BY_SIZE.items():
        streams = [each.stream(size, depth) for each in ends]
        yield beside_release("RDMA stream", size, streams, least_count=2 * depth)
