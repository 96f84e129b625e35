"""The comparisons on one machine: TCP over loopback, and mapping."""

import json
import sys
from pathlib import Path

from measuring import Job, Run, Target
from programs import PATIENCE, Tensord, floor, ucx

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
UCX_OVER_TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "UCX_RNDV_SCHEME": "put_zcopy"}
PLAIN = {"daemon.transport": "tcp", "tcp.encrypt": False}


class Torch:
    """Two processes that stay, since starting PyTorch takes longer than any run."""

    def __init__(self, host, tensord, stack):
        env = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
        env["PYTHONPATH"] = f"{host.build}/python"
        script, folder = Path(__file__).with_name("torch_rank.py"), host.scratch()
        pairs = ((tensord.reader, tensord.source), (tensord.source, tensord.reader))
        self.ranks = [
            host.spawn([sys.executable, script, rank, folder, own.socket, other.address], env=env)
            for rank, (own, other) in enumerate(pairs)
        ]
        for process in self.ranks:
            stack.callback(process.kill)
        self.job("gloo_ping")(1)

    def job(self, job, **arguments):
        def run(count):
            for process in self.ranks:
                process.write(
                    json.dumps({"job": job, "count": count, **arguments}).encode() + b"\n"
                )
            answers = [json.loads(process.readline(PATIENCE)) for process in self.ranks]
            return Run(**answers[0])

        return run


def stream_job(hosts, plain, encrypted, torch, size, depth):
    is_large = size >= 16 * MIB
    contenders = {
        "tensord lent": plain.stream(size, depth),
        "tensord copied": plain.stream(size, depth, "--copy"),
        "tensord TLS": encrypted.stream(size, depth),
        "Gloo": torch.job("gloo_stream", size=size, depth=depth, ways=1),
        "UCX": ucx(hosts, UCX_OVER_TCP, size, 1 if is_large else depth),
    }
    targets = [
        Target("tensord lent", ("Gloo", "UCX"), 1.7 if is_large else None),
        Target("tensord copied", ("Gloo", "UCX"), 1.1 if is_large else None),
    ]
    if is_large:
        contenders["Gloo, 2 groups"] = torch.job("gloo_stream", size=size, depth=depth, ways=2)
        contenders["OpenSSL"] = floor(hosts[0], "tls", size)
        contenders["bare sendfile"] = floor(hosts[0], "sendfile", size)
        targets += [
            Target("tensord TLS", ("OpenSSL",), 0.9),
            Target("tensord lent", ("Gloo, 2 groups",), None),
            Target("tensord lent", ("bare sendfile",), None),
            Target("bare sendfile", ("Gloo", "UCX"), None),
        ]
    if size == 4 * KIB:
        targets.append(Target("tensord copied", ("Gloo",), 5))
    return Job("tcp stream", size, contenders, targets, least_count=2 * depth)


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
    torch, encrypted_torch = (Torch(hosts[0], each, stack) for each in (plain, encrypted))

    yield from round_trip_jobs(hosts, plain, encrypted, torch, encrypted_torch)
    depths = {4 * KIB: 1024, 64 * KIB: 64, MIB: 8, 16 * MIB: 2, 256 * MIB: 2, GIB: 2}
    for size, depth in depths.items():
        yield stream_job(hosts, plain, encrypted, torch, size, depth)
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
