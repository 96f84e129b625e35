"""The comparisons over verbs, in the lab or on two real hosts."""

from measuring import Job, Target
from programs import Tensord, perftest, ucx

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
RDMA = {"daemon.transport": "rdma"}
DEPTH_BY_SIZE = {64 * KIB: 32, MIB: 4, 4 * MIB: 4}
# UCX's best settings on Soft-RoCE, where it also hangs unless the GID check is off.
UCX_IN_THE_LAB = {
    "UCX_TLS": "rc_verbs,ud_verbs",
    "UCX_UD_VERBS_ETH_DGID_CHECK": "n",
    "UCX_RNDV_THRESH": "16K",
    "UCX_ZCOPY_THRESH": "1K",
}


def linked_daemons(hosts, stack, is_emulated):
    # perftest and UCX use one device, and a second emulated one only shares the same cores.
    one_device = {"rdma.device": "rxe0"} if is_emulated else {}
    tensord = stack.enter_context(Tensord(hosts, RDMA | one_device))
    tensord.link()
    return tensord


def jobs(hosts, stack, is_emulated):
    tensord = linked_daemons(hosts, stack, is_emulated)
    rail = next(peer["rails"][0] for peer in tensord.reader.status()["peers"] if peer["rails"])
    env = {"UCX_NET_DEVICES": f"{rail['device']}:{rail['port']}"}
    env.update(UCX_IN_THE_LAB if is_emulated else {"UCX_TLS": "rc"})

    contenders = {
        "tensord": tensord.round_trips(),
        "ib_write_lat": perftest(hosts, rail, 8),
        "UCX": ucx(hosts, env, 8),
    }
    targets = [Target("tensord", ("ib_write_lat",), 0.25), Target("tensord", ("UCX",), None)]
    yield Job("rdma round trip", 8, contenders, targets, True, 50)

    depths = DEPTH_BY_SIZE | ({} if is_emulated else {4 * KIB: 1024, 256 * MIB: 4, GIB: 2})
    for size, depth in sorted(depths.items()):
        contenders = {
            "tensord": tensord.stream(size, depth),
            "ib_write_bw": perftest(hosts, rail, size, min(depth, 4 if is_emulated else 128)),
            "UCX": ucx(hosts, env, size, min(depth, 4 if is_emulated else 128)),
        }
        if is_emulated:  # Soft-RoCE drops packets when much is in flight
            contenders["ib_write_bw, depth 1"] = perftest(hosts, rail, size, 1)
        verbs = tuple(name for name in contenders if name.startswith("ib_write_bw"))
        targets = [
            Target("tensord", verbs, 0.95 if size >= MIB else None),
            Target("tensord", ("UCX",), 0.85 if size >= MIB else 1 if size == 64 * KIB else None),
        ]
        yield Job("rdma stream", size, contenders, targets, least_count=max(depth, 5))

    # The emulator would need most of a minute for each GiB.
    bulk = 16 * MIB if is_emulated else GIB
    loads = {"beside bulk": tensord.round_trips_beside(bulk), "idle": tensord.round_trips()}
    targets = [Target("beside bulk", ("idle",), 0.1, of_p99=True)]
    yield Job("rdma round trip under load", 8, loads, targets, True, 50, has_company=True)
