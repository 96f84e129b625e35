"""The comparisons on one machine: TCP over loopback, and mapping."""

from measuring import Job, Target
from programs import Ranks, Tensord, floor, ucx

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
UCX_OVER_TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "UCX_RNDV_SCHEME": "put_zcopy"}
PLAIN = {"daemon.transport": "tcp", "tcp.encrypt": False}


def torch_ranks(tensord, stack):
    ranks = Ranks("torch_rank.py", tensord, stack)
    ranks.job("gloo_ping")(1)
    return ranks


def small_stream_job(hosts, plain, encrypted, torch, size, depth):
    contenders = {
        "tensord lent": plain.stream(size, depth),
        "tensord copied": plain.stream(size, depth, "--copy"),
        "tensord TLS": encrypted.stream(size, depth),
        "Gloo": torch.job("gloo_stream", size=size, depth=depth, ways=1),
        "UCX": ucx(hosts, UCX_OVER_TCP, size, depth),
    }
    targets = [Target(f"tensord {way}", ("Gloo", "UCX"), None) for way in ("lent", "copied")]
    if size == 4 * KIB:
        targets.append(Target("tensord copied", ("Gloo",), 5))
    return Job("tcp stream", size, contenders, targets, least_count=2 * depth)


def large_stream_job(hosts, torch, encrypted_torch, size, depth):
    shape, peers = {"size": size, "depth": depth}, ("Gloo, 2 groups", "UCX")
    contenders = {
        "tensord lent": torch.job("tensord_stream", lend=True, **shape),
        "tensord copied": torch.job("tensord_stream", lend=False, **shape),
        "Gloo, 2 groups": torch.job("gloo_stream", ways=2, **shape),
        "UCX": ucx(hosts, UCX_OVER_TCP, size, 1),
    }
    targets = [Target("tensord lent", peers, 1.2), Target("tensord copied", peers, 1)]
    if depth > 1:
        contenders |= {
            "tensord TLS": encrypted_torch.job("tensord_stream", lend=True, **shape),
            "bare TLS": floor(hosts[0], "tls", size),
            "bare sendfile": floor(hosts[0], "sendfile", size),
        }
        targets += [
            Target("tensord TLS", ("bare TLS",), 0.95 if size >= 256 * MIB else None),
            Target("tensord TLS", peers, None),
            Target("tensord lent", ("bare sendfile",), None),
        ]
    name = "tcp stream" if depth > 1 else "tcp one at a time"
    return Job(name, size, contenders, targets, fixed_count=2 * GIB // size)


def first_transfer_job(torch):
    ways = {
        name: torch.job("first_transfer", size=GIB, by_gloo=name != "tensord")
        for name in ("tensord", "Gloo, 2 groups")
    }
    targets = [Target("tensord", ("Gloo, 2 groups",), 2)]
    return Job("tcp first transfer", GIB, ways, targets, fixed_count=1)


def dict_size(largest):
    sizes = [256 << shift for shift in range((largest // 256).bit_length())]
    return sum(sizes[i % len(sizes)] for i in range(1000))


def dict_job(torch, encrypted_torch, largest, ratio):
    contenders = {
        "tensord copied": torch.job("tensord_dict", largest=largest, lend=False),
        "tensord lent": torch.job("tensord_dict", largest=largest, lend=True),
        "tensord TLS": encrypted_torch.job("tensord_dict", largest=largest, lend=False),
        "Gloo": torch.job("gloo_dict", largest=largest, flatten=False),
        "Gloo, flattened": torch.job("gloo_dict", largest=largest, flatten=True),
        "RPC": torch.job("rpc_dict", largest=largest),
    }
    targets = [
        Target("tensord copied", ("Gloo", "RPC"), ratio),
        Target("tensord lent", ("Gloo", "RPC"), None),
        Target("tensord copied", ("Gloo, flattened",), None),
    ]
    return Job("tcp python dict", dict_size(largest), contenders, targets, least_count=2)


def round_trip_jobs(hosts, plain, encrypted, torch, encrypted_torch):
    from_python = {
        "tensord": torch.job("tensord_ping", call_sites=True),
        "tensord, no call sites": torch.job("tensord_ping", call_sites=False),
        "tensord TLS": encrypted_torch.job("tensord_ping", call_sites=True),
        "Gloo": torch.job("gloo_ping"),
        "RPC": torch.job("rpc_ping"),
    }
    targets = [Target("tensord", ("Gloo",), 1), Target("tensord", ("RPC",), 4)]
    targets.append(Target("tensord", ("tensord, no call sites",), None))
    yield Job("tcp python round trip", 8, from_python, targets, True, 200)
    from_c = {
        "tensord": plain.round_trips(),
        "tensord TLS": encrypted.round_trips(),
        "UCX": ucx(hosts, UCX_OVER_TCP, 8),
        "bare relay": floor(hosts[0], "relay", 8),
    }
    targets = [Target("tensord", (peer,), None) for peer in ("UCX", "bare relay")]
    yield Job("tcp round trip", 8, from_c, targets, True, 200)
    loads = {"beside 1 GiB": plain.round_trips_beside(GIB), "idle": plain.round_trips()}
    targets = [Target("beside 1 GiB", ("idle",), 0.1, of_p99=True)]
    yield Job("tcp round trip under load", 8, loads, targets, True, 200, has_company=True)


def jobs(hosts, stack):
    plain = stack.enter_context(Tensord(hosts, PLAIN))
    encrypted = stack.enter_context(Tensord(hosts, {"daemon.transport": "tcp"}))
    torch, encrypted_torch = (torch_ranks(each, stack) for each in (plain, encrypted))

    yield from round_trip_jobs(hosts, plain, encrypted, torch, encrypted_torch)
    for size, depth in {4 * KIB: 1024, 64 * KIB: 64, MIB: 8}.items():
        yield small_stream_job(hosts, plain, encrypted, torch, size, depth)
    for size in 16 * MIB, 256 * MIB, GIB:
        for depth in 2, 1:
            yield large_stream_job(hosts, torch, encrypted_torch, size, depth)
    yield first_transfer_job(torch)
    yield dict_job(torch, encrypted_torch, 256 * KIB, 2)
    yield dict_job(torch, encrypted_torch, 4 * MIB, 1.25)

    size = 100_000 * 4 * KIB
    layouts = {
        "scattered": plain.stream(size, 1, "--block", 4 * KIB),
        "one piece": plain.stream(size, 1),
    }
    yield Job("tcp 100,000 blocks", size, layouts, [Target("scattered", ("one piece",), 0.6)])
    size = 256 * MIB
    ways = {
        "tensord mapped": plain.stream(size, 1, "--map", peer="local"),
        "tensord copied": plain.stream(size, 1, peer="local"),
        "memcpy": floor(hosts[0], "memcpy", size),
    }
    yield Job("one host", size, ways, [Target("tensord mapped", ("memcpy",), 10)])
