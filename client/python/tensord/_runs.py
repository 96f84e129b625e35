"""Which rank of which run a publisher of shards is."""

from __future__ import annotations

import hashlib
import importlib
import operator
import os
import secrets
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from .errors import InvalidArgumentError


class Membership(NamedTuple):
    rank: int
    ranks: int
    run: str


_lock = threading.Lock()
_by_group: weakref.WeakKeyDictionary[Any, Membership] = weakref.WeakKeyDictionary()
_ALONE = secrets.token_hex(8)


def agree_on_run(store: Any, key: str, rank: int, job_start: float = 0) -> str:
    """Joins the run that `key` names in a torch.distributed store, and waits for no other rank.

    A store can outlive its ranks, as torchrun's does. A rank that finds its own place taken, or a
    run from before `job_start`, is the first of a restarted job. It begins the run that the others
    will find.
    """
    own, ended = f"{secrets.token_hex(8)} {time.time()}", ""
    while True:
        found: str = store.compare_set(key, ended, own).decode()
        run, began = found.split()
        is_current = found == own or float(began) >= job_start
        if is_current and store.compare_set(f"{key}/{run}/{rank}", "", own).decode() == own:
            return run
        ended = found


def _job_start() -> float:
    """torchrun starts all ranks together, so there it is this process's start. Otherwise 0."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _of_group(group: Any) -> Membership:
    dist = importlib.import_module("torch.distributed")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidArgumentError(f"`group` is a process group that has this rank, not {group!r}")
    with _lock:
        if group not in _by_group:
            rank, ranks = dist.get_rank(group), dist.get_world_size(group)
            members = [dist.distributed_c10d.get_global_rank(group, i) for i in range(ranks)]
            key = f"tensord/run/{hashlib.sha256(str(members).encode()).hexdigest()[:16]}"
            store = dist.distributed_c10d._get_default_store()
            run = agree_on_run(store, key, rank, _job_start())
            _by_group[group] = Membership(rank, ranks, run)
        return _by_group[group]


def membership(group: Any, rank: int | None, ranks: int | None, run: str | None) -> Membership:
    if rank is None and ranks is None:
        dist = sys.modules.get("torch.distributed")
        if not (dist and dist.is_available() and dist.is_initialized()):
            raise InvalidArgumentError(
                "shards need `rank`, `ranks` and `run`, or an initialised torch.distributed"
            )
        found = _of_group(group)
        return found if run is None else found._replace(run=run)
    if rank is None or ranks is None or group is not None:
        raise InvalidArgumentError("give both `rank` and `ranks`, or else a `group`")
    if not 0 <= operator.index(rank) < operator.index(ranks) < 1 << 31:
        raise InvalidArgumentError(f"`rank` cannot be {rank} among {ranks} ranks")
    if run is None and ranks > 1:
        raise InvalidArgumentError(
            "`rank` and `ranks` need a `run`: a name that all ranks share, new after each restart"
        )
    return Membership(rank, ranks, _ALONE if run is None else run)
