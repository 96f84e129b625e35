"""Where weights come from, and one rank's reads of one step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensord

from ._stand_in import Box, Weight


@dataclass
class Source:
    """The options of `--model-loader-extra-config` and of `receive_weights`."""

    hosts: Sequence[str]
    name: str
    step: int | None = None  # None: the highest
    timeout: float = 300
    offer: str | None = None  # the name under which other replicas can load from this one

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Source:
        """Values may be strings, which is all that vLLM's HTTP route promises to pass on."""
        known = [each.name for each in dataclasses.fields(cls)]
        try:
            if unknown := options.keys() - known:
                raise ValueError(f"{min(unknown)!r} is none of {', '.join(known)}")
            if not (options.get("hosts") and options.get("name")):
                raise ValueError('it needs "hosts" and "name"')
            source = cls(**{key: value for key, value in options.items() if value is not None})
            hosts = source.hosts.split(",") if isinstance(source.hosts, str) else source.hosts
            source.hosts = [str.strip(host) for host in hosts]
            source.step = None if source.step is None else int(str(source.step))
            source.timeout = float(source.timeout)
            if source.offer == source.name:
                raise ValueError('"offer" must differ from "name", or it would hide newer steps')
        except (TypeError, ValueError) as error:
            raise tensord.InvalidArgumentError(f"bad source of weights: {error}") from None
        return source


def origin_of(run: str | None) -> str:
    """The trainer's run. A replica that offers its weights adds its own layout after a plus."""
    return (run or "").partition("+")[0][:40]


@dataclass
class Subscriptions:
    """One for each round of a plan. Only a subscription reads deltas.

    It takes no step, but gives what was published last. So these are kept only while every step
    that was asked for was that one, and higher than the one before.
    """

    key: object = None
    step: int = 0
    each: list[tuple[Iterator[tensord.Received], dict[str, tensord.Shard]]] = field(
        default_factory=list
    )


class Reader:
    def __init__(self, td: tensord.Client, source: Source, step: int, origin: str) -> None:
        self._td, self._source, self.step, self.origin = td, source, step, origin
        self.moved_bytes = self.saved_bytes = 0

    def read_box(self, weight: Weight, box: Box) -> Any:
        tensor = self._td.empty(box.shape, weight.whole.dtype)
        self._read({weight.key: weight.shard(tensor, box)})
        return tensor

    def read_rounds(self, rounds: list[dict[str, tensord.Shard]], kept: Subscriptions) -> None:
        hosts, name, timeout = self._source.hosts, self._source.name, self._source.timeout
        key, earlier, kept.each = (hosts, name, timeout, len(rounds)), kept.each, []
        if kept.key != key or self.step <= kept.step:
            earlier = []
        is_newest = self._td.stat(hosts, name, self.step, newest=True, wait=False).step == self.step
        following = []
        for number, shards in enumerate(rounds):
            if is_newest:
                steps, out = earlier[number] if earlier else self._subscribe()
                out.update(shards)
                got = self._counted(next(steps))
                out.clear()
                following.append((steps, out))
                is_newest = (got.step, origin_of(got.run)) == (self.step, self.origin)
            if not is_newest:
                self._read(shards)
        kept.key, kept.step, kept.each = key, self.step, following if is_newest else []

    def _subscribe(self) -> tuple[Iterator[tensord.Received], dict[str, tensord.Shard]]:
        out: dict[str, tensord.Shard] = {}  # it is looked at anew for each step
        hosts, name, timeout = self._source.hosts, self._source.name, self._source.timeout
        return self._td.subscribe(hosts, name, out=out, cast=True, timeout=timeout), out

    def _read(self, shards: dict[str, tensord.Shard]) -> None:
        got = self._td.receive(
            self._source.hosts,
            self._source.name,
            self.step,
            out=shards,
            cast=True,
            peek=True,
            wait=False,
            timeout=self._source.timeout,
            details=True,
        )
        if origin_of(self._counted(got).run) != self.origin:
            raise tensord.AbortedError(f"another run has replaced step {self.step} while it loaded")

    def _counted(self, got: tensord.Received) -> tensord.Received:
        self.moved_bytes += got.moved_bytes
        self.saved_bytes += got.saved_bytes
        return got
