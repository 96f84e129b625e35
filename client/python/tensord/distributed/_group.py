"""The process group: it names and counts the messages between its ranks."""

from __future__ import annotations

import collections
import itertools
import os
import sys
import threading
from typing import Any

import torch
import torch.distributed as dist

from ._any_rank import FromAnyRank
from ._collectives import Collectives
from ._daemon import client_for
from ._messages import Receive, Send
from ._peer import Peer
from ._presence import Presence
from ._work import Work

NAME = "tensord"

_BROADCAST = "broadcast"  # in place of a tag


class Group(Collectives):
    """The Nth message with a tag is published as SENDER'S PREFIX/DESTINATION/TAG/N."""

    def __init__(self, options: Any, nccl_options: Any = None) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(options, nccl_options)
        self._timeout = options.timeout.total_seconds()
        self._sent: dict[object, Any] = collections.defaultdict(itertools.count)
        self._received: collections.Counter[object] = collections.Counter()
        self._matching = threading.RLock()

        job_ranks = list(options.global_ranks_in_group) or list(range(size))
        machines = self._exchange(os.uname().nodename)
        self._td, is_private = client_for(job_ranks[rank], spans_hosts=len(set(machines)) > 1)
        addresses = self._td.addresses(self)
        self._presence = Presence(self._td, is_private, job_ranks[rank], self._timeout)
        members = zip(job_ranks, addresses, self._exchange(self._presence.prefix))
        self._peers = [Peer(self._td, self._timeout, *each) for each in members]
        for neighbour in {(rank - 1) % size, (rank + 1) % size}:
            self._peer(neighbour)  # a stage may fail before its first message

    def _exchange(self, own: str) -> list[str]:
        everyone = [own] * self.size()
        dist.all_gather_object(everyone, own, self)
        return everyone

    def _peer(self, rank: int) -> Peer:
        if not 0 <= rank < len(self._peers):
            raise ValueError(f"a group of {len(self._peers)} has no rank {rank}")
        if rank != self.rank():
            self._presence.partners.add(self._peers[rank])
        return self._peers[rank]

    def _send(self, tensors: list[Any], ranks: list[int], tag: int | str) -> Work:
        peers, loanable = [self._peer(rank) for rank in ranks], self._loanable(_only(tensors))
        names = [self._name_of(self.rank(), r, tag, next(self._sent[r, tag])) for r in ranks]
        sends = [Send(*each, loanable) for each in zip(peers, names)]
        return Work(self._presence.rank, sends, tensors)

    def _loanable(self, tensor: Any) -> Any:
        """Of host memory, only the daemon's kind can be lent."""
        if tensor.is_cuda:
            return tensor.contiguous()
        return self._td.empty(tensor.shape, tensor.dtype).copy_(tensor)

    def _receive(self, tensors: list[Any], rank: int, tag: int | str) -> Receive:
        peer, out = self._peer(rank), _only(tensors)
        with self._matching:
            receive = Receive(peer, self._next_from(rank, tag), out)
            self._received[rank, tag] += 1
        return receive

    def _next_from(self, rank: int, tag: int | str) -> str:
        return self._name_of(rank, self.rank(), tag, self._received[rank, tag])

    def _name_of(self, source: int, destination: int, tag: int | str, count: int) -> str:
        return f"{self._peers[source].prefix}{destination}/{tag}/{count}"

    def send(self, tensors: list[Any], dstRank: int, tag: int) -> Work:
        return self._send(tensors, [dstRank], tag)

    def recv(self, tensors: list[Any], srcRank: int, tag: int) -> Work:
        return Work(self._presence.rank, [self._receive(tensors, srcRank, tag)], tensors, srcRank)

    def recv_anysource(self, tensors: list[Any], tag: int) -> Work:
        def take(rank: int, name: str) -> Receive | None:
            with self._matching:
                is_free = name == self._next_from(rank, tag)
                return self._receive(tensors, rank, tag) if is_free else None

        others = {rank: self._peer(rank) for rank in range(self.size()) if rank != self.rank()}
        return FromAnyRank(
            self._presence.rank,
            tensors,
            others,
            lambda rank: self._next_from(rank, tag),
            take,
            self._timeout,
        )

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int = 0) -> Work:
        """Like PyTorch's own, it takes a list and options, or one tensor and the root's rank."""
        if isinstance(tensors, torch.Tensor):
            tensors = [tensors]
        root = root if opts is None else getattr(opts, "rootRank", opts)
        if root == self.rank():
            return self._send(tensors, [r for r in range(self.size()) if r != root], _BROADCAST)
        return Work(self._presence.rank, [self._receive(tensors, root, _BROADCAST)], tensors)

    def shutdown(self) -> None:
        """`destroy_process_group` calls it, often in a `finally` while an exception passes."""
        self._presence.leave(sys.exc_info()[1])
        super().shutdown()

    def getBackendName(self) -> str:
        return NAME


def _only(tensors: list[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"a message is one tensor, not {len(tensors)}")
    tensor = tensors[0].data  # as with PyTorch's own backends, autograd does not see the write
    # Shapes must agree, but pipelining itself receives a scalar into a vector of one.
    return tensor.squeeze() if tensor.numel() == 1 else tensor
