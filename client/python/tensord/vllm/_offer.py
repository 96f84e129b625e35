"""A running replica's weights, published for new replicas to load.

Each rank publishes the boxes that it loaded, under the checkpoint's own keys. So a reader may have
another layout, and cannot tell a replica from a trainer.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import threading

import tensord

from ._plan import Piece, in_rounds
from ._ranks import Ranks

_LIFETIME = 60.0  # after the replica's death
_log = logging.getLogger("vllm.tensord")


class Offer:
    def __init__(self, td: tensord.Client, ranks: Ranks) -> None:
        self._td, self._ranks = td, ranks
        self._refs: list[tensord.Ref] = []
        self._is_lent = False
        self._withdrawn = threading.Event()

    def publish(self, name: str, step: int, origin: str, pieces: list[Piece], lend: bool) -> None:
        """All ranks call it. Each round of a rank counts as a rank of the publication."""
        distinct = {(each.weight.key, each.box): each for each in pieces}.values()
        rounds = in_rounds([self._lendable(each) if lend else each for each in distinct])
        boxes = [sorted((k, s.offset, *s.tensor.shape) for k, s in each.items()) for each in rounds]
        layouts = self._ranks.gather((len(rounds), _digest(boxes)))
        counts = [count for count, _ in layouts]
        # Replicas of one layout get the same run, so readers spread over them.
        run, first = f"{origin}+{_digest(layouts)}", sum(counts[: self._ranks.rank])

        def publish_rounds() -> None:
            for rank, shards in enumerate(rounds, first):
                with contextlib.suppress(tensord.NotFoundError):  # a twin's, on this host
                    self._td.drop(f"{name}/@{run}/{rank}", step)
                member = {"rank": rank, "ranks": sum(counts), "run": run}
                self._refs.append(
                    self._td.publish(
                        name, shards, step, keep=True, lend=lend, ttl=_LIFETIME, **member
                    )
                )

        self._is_lent, self._withdrawn = lend, threading.Event()
        self._ranks.together(publish_rounds)
        threading.Thread(target=self._renew, args=[self._withdrawn], daemon=True).start()

    def withdraw(self) -> None:
        """Returns once nothing reads the parameters. Reads that have begun finish first."""
        self._withdrawn.set()
        for ref in self._refs:
            with contextlib.suppress(tensord.Error):
                self._td.stat(ref, wait=False)  # its name may be a twin's by now
                self._td.drop(ref.name, ref.step)
        for ref in self._refs if self._is_lent else ():
            ref.released.exception()
        self._refs = []

    def _lendable(self, piece: Piece) -> Piece:
        """A weight that the loader has transposed would be lent element by element."""
        tensor = piece.tensor
        if tensor.dim() == 0 or tensor.stride(-1) == 1:
            return piece
        return piece._replace(tensor=self._td.empty(tensor.shape, tensor.dtype).copy_(tensor))

    def _renew(self, withdrawn: threading.Event) -> None:
        while not withdrawn.wait(_LIFETIME / 4):
            try:
                for ref in self._refs:
                    self._td.renew(ref, ttl=_LIFETIME)
            except tensord.Error as error:
                _log.info("this replica no longer offers its weights: %s", error.message)
                return


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
