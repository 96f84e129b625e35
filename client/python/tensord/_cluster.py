"""How the ranks of a job learn where the others' daemons are."""

from __future__ import annotations

import ipaddress
import json
from typing import Any, NamedTuple

from .errors import FailedPreconditionError, InvalidArgumentError


class Member(NamedTuple):
    address: str
    host: str
    key: str  # the public name of its cluster key; empty if it has several, as in a rotation


def _through_group(own: Member, group: Any) -> list[Member]:
    import torch.distributed as dist

    if group is None and not dist.is_initialized():
        raise FailedPreconditionError("call init_process_group first, or give a store")
    members: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(members, tuple(own), group)
    return [Member(*each) for each in members]


def _through_store(own: Member, store: Any, rank: int | None, ranks: int | None) -> list[Member]:
    if rank is None or ranks is None or not 0 <= rank < ranks:
        raise InvalidArgumentError("a store needs `ranks`, and this process's `rank` below that")
    # Counting the calls keeps an earlier one's addresses out of this one.
    call = store.add(f"tensord/calls/{rank}", 1)
    store.set(f"tensord/members/{call}/{rank}", json.dumps(own))
    return [Member(*json.loads(store.get(f"tensord/members/{call}/{i}"))) for i in range(ranks)]


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check(members: list[Member]) -> None:
    """Every rank sees the same list, so all of them raise, and none waits for a transfer."""
    spans_hosts = len({member.host for member in members}) > 1
    for rank, member in enumerate(members):
        if spans_hosts and _is_loopback(member.address):
            raise FailedPreconditionError(
                f"the daemon of rank {rank} listens only on {member.host}'s loopback: "
                "give tensord-run --listen 0.0.0.0:0, or set daemon.listen"
            )
    keys = [member.key for member in members]
    if all(keys) and (other := next((i for i, key in enumerate(keys) if key != keys[0]), 0)):
        raise FailedPreconditionError(
            f"the daemons of ranks 0 and {other} have different cluster keys: give every host the "
            "same TENSORD_KEY, from `openssl rand -hex 32`, or the same daemon.key_file"
        )


def addresses(own: Member, source: Any, rank: int | None, ranks: int | None) -> list[str]:
    if hasattr(source, "set") and hasattr(source, "get"):
        members = _through_store(own, source, rank, ranks)
    else:
        members = _through_group(own, source)
    _check(members)
    return [member.address for member in members]
