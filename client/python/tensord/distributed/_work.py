"""What an asynchronous call returns."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._messages import Message


class Work(dist.Work):
    """One send or receive, or the sends of a broadcast. `rank` is this one's in the whole job."""

    def __init__(
        self, rank: int, messages: Sequence[Message], tensors: list[Any], source: int = -1
    ) -> None:
        super().__init__()
        self._rank, self._messages, self._tensors, self._source = rank, messages, tensors, source
        self._failure: str | None = None
        self._waiting = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        deadline = time.monotonic() + timeout.total_seconds() if timeout else math.inf
        with self._waiting:
            self._failure = self._failure or self._finish(deadline)
        if self._failure:
            raise dist.DistBackendError(f"rank {self._rank} could not {self._failure.rstrip()}")
        return True

    def _finish(self, deadline: float) -> str | None:
        for message in self._messages:
            if fault := message.finish(deadline):
                for other in self._messages:
                    other.stop()
                return f"{message.verb} rank {message.peer.rank}: {fault}"
        return None

    def is_completed(self) -> bool:
        return all(
            each.future.done() or ((end := each.peer.poll()) and end.is_crash)
            for each in self._messages
        )

    def result(self) -> list[Any]:
        return self._tensors

    def _source_rank(self) -> int:
        return self._source

    source_rank = _source_rank

    def get_future(self) -> Any:
        future = torch.futures.Future()

        def complete() -> None:
            try:
                self.wait()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(self._tensors)

        threading.Thread(target=complete, daemon=True).start()
        return future
