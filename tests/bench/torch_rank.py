"""Streams, round trips and dicts between two PyTorch processes."""

import itertools
import statistics
import time

import tensord
import torch
import torch.distributed as dist
from rank import (
    FOLDER,
    IS_READER,
    OTHER,
    PEER,
    RANK,
    SOCKET,
    content,
    move_by_gloo,
    post_to_gloo,
    serve,
    steps,
    timed,
    verify,
)
from torch.distributed import rpc

DTYPES = (torch.float32, torch.float16, torch.int64, torch.uint8)
offered = {}


def state_dict(largest):
    sizes = itertools.cycle([256 << shift for shift in range((largest // 256).bit_length())])
    return {f"layer.{i}": content(next(sizes), DTYPES[i % 4], i) for i in range(1000)}


def timed_stream(count, depth, start_one):
    """`start_one` takes a slot, and returns a function that waits for the transfer."""

    def move(total):
        window = [None] * depth
        for number in range(total + depth):
            slot = number % depth
            if window[slot]:
                window[slot]()
            window[slot] = start_one(slot) if number < total else None

    move(depth)
    dist.barrier()
    start = time.perf_counter()
    move(count)
    return {"seconds": (time.perf_counter() - start) / count}


def gloo_stream(count, size, depth, ways):
    wanted = content(size, torch.uint8, 1)
    buffers = [torch.zeros_like(wanted) if IS_READER else wanted for _ in range(depth)]

    def start_one(slot):
        works = post_to_gloo(buffers[slot], ways, slot)
        return lambda: [work.wait() for work in works]

    result = timed_stream(count, depth, start_one)
    verify(buffers[0], wanted)
    return result


def tensord_stream(count, size, depth, lend):
    """The source learns that a snapshot has been read as Gloo's does: from the reader."""
    wanted = content(size, torch.uint8, 1)
    with tensord.connect(SOCKET) as td:
        if IS_READER:
            buffers = [td.empty((size,), torch.uint8).zero_() for _ in range(depth)]
        else:
            buffers = [td.empty((size,), torch.uint8).copy_(wanted) if lend else wanted]

        def start_one(slot):
            step = next(steps)
            if IS_READER:
                received = td.receive_async(PEER, "stream", step, out=buffers[slot])
                if lend:
                    return received.result
                return lambda: (received.result(), td.publish("read", None, step))
            published = td.publish("stream", buffers[0], step, lend=lend)
            return published.released.result if lend else lambda: td.receive(PEER, "read", step)

        result = timed_stream(count, depth, start_one)
        verify(buffers[0], wanted)
        dist.barrier()
    return result


def first_transfer(count, size, by_gloo):
    """Into new memory, and for tensord with new clients.

    A hypervisor may take free pages away within seconds, and be slow to give them back. So an
    untimed transfer of the same kind goes first.
    """
    wanted, times = content(size, torch.uint8, 1), []
    for _ in range(1 + count):
        with tensord.connect(SOCKET) as td:
            got, step = wanted, next(steps)
            dist.barrier()
            start = time.perf_counter()
            if by_gloo:
                move_by_gloo(got := torch.empty_like(wanted) if IS_READER else wanted)
            elif IS_READER:
                got = td.receive(PEER, "first", step)
            else:
                td.publish("first", wanted, step)
            times.append(time.perf_counter() - start)
            dist.barrier()
            verify(got, wanted)
            del got
        time.sleep(0.2)  # for the daemons to let go of the memory
    return {"seconds": statistics.median(times[1:])}


def gloo_ping(count):
    ping, answer = torch.ones(2), torch.zeros(2)

    def once():
        if IS_READER:
            work = dist.irecv(answer, OTHER)
            dist.send(ping, OTHER)
            work.wait()
        else:
            dist.recv(answer, OTHER)
            dist.send(answer, OTHER)

    result = timed(count, once, 100)
    verify(answer, ping)
    return result


def echo(value):
    return value


def rpc_ping(count):
    ping = torch.ones(2)
    verify(rpc.rpc_sync(f"rank{OTHER}", echo, (ping,)), ping)
    return timed(count, lambda: IS_READER and rpc.rpc_sync("rank1", echo, (ping,)), 100)


def tensord_ping(count, call_sites):
    with tensord.connect(SOCKET, call_sites=call_sites) as td:
        ping, answer = torch.ones(2), td.empty((2,), torch.float32)
        if not IS_READER:
            td.receive(PEER, "ping", next(steps), out=answer)

        def once():
            step = next(steps)
            if IS_READER:
                td.publish_async("ping", ping, step, more=True)
                td.receive(PEER, "pong", step, out=answer)
            else:
                td.publish_async("pong", answer, step - 1, more=True)
                td.receive(PEER, "ping", step, out=answer)

        times = []
        for _ in range(100 + count):
            start = time.perf_counter()
            once()
            times.append(time.perf_counter() - start)
        if IS_READER:
            td.publish("ping", ping, next(steps))
        verify(answer, ping)
    times = times[100:]
    return {"seconds": statistics.median(times), "p99": sorted(times)[int(0.99 * count)]}


def timed_dict(count, wanted, move, receives):
    """The reader asks for each copy, so that no two overlap."""
    result = timed(count, move)
    if IS_READER:
        for key, value in receives().items():
            verify(value, wanted[key])
    return result


def gloo_dict(count, largest, flatten):
    wanted = state_dict(largest)
    state = {key: torch.zeros_like(each) for key, each in wanted.items()} if IS_READER else wanted
    pieces = [each.view(torch.uint8) for each in state.values()]
    flat, go = torch.cat(pieces), torch.zeros(1)
    places = flat.split([len(piece) for piece in pieces])

    def move():
        if IS_READER:
            parts = [flat] if flatten else pieces
            works = [dist.irecv(part, OTHER, tag=tag) for tag, part in enumerate(parts)]
            dist.send(go, OTHER)
        else:
            dist.recv(go, OTHER)
            parts = [torch.cat(pieces, out=flat)] if flatten else pieces
            works = [dist.isend(part, OTHER, tag=tag) for tag, part in enumerate(parts)]
        for work in works:
            work.wait()
        if IS_READER and flatten:
            for piece, place in zip(pieces, places, strict=True):
                piece.copy_(place)

    return timed_dict(count, wanted, move, lambda: state)


def fetch_offered():
    return offered


def rpc_dict(count, largest):
    offered.update(state_dict(largest))
    got = {}
    dist.barrier()

    def move():
        if IS_READER:
            got.update(rpc.rpc_sync("rank1", fetch_offered))

    result = timed_dict(count, offered, move, lambda: got)
    dist.barrier()
    offered.clear()
    return result


def tensord_dict(count, largest, lend):
    wanted = state = state_dict(largest)
    with tensord.connect(SOCKET) as td:
        if IS_READER or lend:
            state = {key: td.empty(each.shape, each.dtype) for key, each in wanted.items()}
            for key, each in state.items():
                each.zero_() if IS_READER else each.copy_(wanted[key])

        def move():
            step = next(steps)
            if IS_READER:
                td.publish("go", None, step)
                td.receive(PEER, "weights", step, out=state)
            else:
                td.receive(PEER, "go", step)
                td.publish("weights", state, step, lend=lend)

        return timed_dict(count, wanted, move, lambda: state)


if __name__ == "__main__":
    # These two keep RPC off shared memory, as it would be between hosts.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{FOLDER}/rpc", _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(f"rank{RANK}", rank=RANK, world_size=2, rpc_backend_options=options)
    serve(globals())
