"""A lease: the blocks that prefill lends for one request, and how decode keeps and ends it.

Each prefill rank lends its part for one reader. Decode's ranks only peek, since prefill cannot know
how many they are. Decode's scheduler then declines every part, which frees the blocks.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensord

RUN = "kv"
# Prefill's workers lend in the step after its answer, so decode can be there first.
LENDING_DELAY_MAX = 10.0
_RANKS_MAX = 1024
_RENEWALS_PER_LEASE = 6


def prefix_of(engine: str) -> str:
    return f"vllm/kv/{engine}/"


@dataclass(frozen=True)
class Lease:
    engine: str
    request: str
    hosts: tuple[str, ...]  # of each prefill rank

    @property
    def name(self) -> str:
        return prefix_of(self.engine) + self.request

    def parts(self) -> Iterator[tuple[str, str]]:
        """The peer and the name of each rank's publication."""
        return ((host, f"{self.name}/@{RUN}/{rank}") for rank, host in enumerate(self.hosts))

    def params(self, tp_size: int) -> dict[str, Any]:
        """In NIXL's words. Only an engine that spans hosts needs one more."""
        host, _, port = self.hosts[0].rpartition(":")
        params = {
            "remote_engine_id": self.engine,
            "remote_request_id": self.request,
            "remote_host": host.strip("[]"),
            "remote_port": int(port),
            "tp_size": tp_size,
            "pp_size": len(self.hosts) // tp_size,
        }
        return params | ({"remote_hosts": list(self.hosts)} if len(set(self.hosts)) > 1 else {})

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> Lease:
        """Raises ValueError, since `params` come straight from an HTTP client."""
        host, port = _field(params, "remote_host", str), _field(params, "remote_port", int)
        ranks = _field(params, "tp_size", int, 1) * _field(params, "pp_size", int, 1)
        if not 1 <= ranks <= _RANKS_MAX:
            raise ValueError(f"kv_transfer_params names {ranks} ranks")
        peer = f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
        hosts = _field(params, "remote_hosts", list, [peer] * ranks)
        if len(hosts) != ranks or not all(isinstance(each, str) for each in hosts):
            raise ValueError(f"remote_hosts of kv_transfer_params must be {ranks} addresses")
        engine, request = (_field(params, f"remote_{key}_id", str) for key in ("engine", "request"))
        return cls(engine, request, tuple(hosts))

    def give_back(self, td: tensord.Client) -> None:
        """It does not wait. If it fails, the lease runs out by itself."""
        for host, name in self.parts():
            with contextlib.suppress(tensord.Error, ValueError):
                td.decline_async(host, name, timeout=LENDING_DELAY_MAX)


def _field(params: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = default if params.get(key) is None else params[key]
    if kind is int and isinstance(value, str) and value.isdecimal():
        return int(value)
    if not isinstance(value, kind):
        raise ValueError(f"{key} of kv_transfer_params must be a {kind.__name__}, not {value!r}")
    return value


class Keeper:
    """Renews the leases that requests hold, and gives each back when its last request lets go.

    Each prefill engine has a thread while it has leases, so a frozen one delays no other's.
    """

    def __init__(self, td: tensord.Client, duration: float) -> None:
        self._td, self._duration = td, duration
        self._held: dict[tuple[str, ...], collections.Counter[Lease]] = {}
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def hold(self, lease: Lease) -> None:
        with self._lock:
            if lease.hosts not in self._held:
                self._held[lease.hosts] = collections.Counter()
                threading.Thread(target=self._keep, args=[lease.hosts], daemon=True).start()
            self._held[lease.hosts][lease] += 1

    def let_go(self, lease: Lease) -> None:
        with self._lock:
            held = self._held[lease.hosts]
            held[lease] -= 1
            if held[lease]:
                return
            del held[lease]
        lease.give_back(self._td)

    def stop(self) -> None:
        self._stopped.set()

    def _keep(self, hosts: tuple[str, ...]) -> None:
        period = self._duration / _RENEWALS_PER_LEASE
        while not self._stopped.wait(period):
            with self._lock:
                if not (leases := list(self._held[hosts])):
                    del self._held[hosts]
                    return
            for lease in leases:
                # A lease that is gone shows when its blocks are pulled.
                with contextlib.suppress(tensord.Error, ValueError):
                    for host, name in lease.parts():
                        self._td.renew(host, name, ttl=self._duration, timeout=period)
