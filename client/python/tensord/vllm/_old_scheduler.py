"""Gives the scheduler of vLLM 0.10 what later ones do for a connector.

It learns to announce new requests, to recompute after a failed pull, to go on stepping while
blocks are lent, and to keep a finished request apart from a new one with its id. A scheduler
without a TensordConnector behaves as before.
"""

from __future__ import annotations

import functools
import time
import uuid
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from ._connector import TensordConnector
from ._orders import SUCCEEDED

_IDLE_PAUSE = 0.001


@functools.cache
def extend() -> None:
    methods: list[Callable[..., Any]] = [
        add_request,
        schedule,
        has_finished_requests,
        _free_request,
        _update_from_kv_xfer_finished,
    ]
    for method in methods:
        setattr(Scheduler, method.__name__, _around(getattr(Scheduler, method.__name__), method))


def _around(original: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(self: Any, *args: Any) -> Any:
        for each in getattr(self.connector, "_connectors", [self.connector]):  # MultiConnector's
            if isinstance(each, TensordConnector):
                return method(self, each.scheduler, functools.partial(original, self), *args)
        return original(self, *args)

    return call


def add_request(self: Any, ours: Any, original: Any, request: Any) -> None:
    original(request)
    ours.admit(request)


def schedule(self: Any, ours: Any, original: Any) -> Any:
    output = original()
    if ours.is_moving() and not output.total_num_scheduled_tokens:
        time.sleep(_IDLE_PAUSE)  # the engine polls
    return output


def has_finished_requests(self: Any, ours: Any, original: Any) -> Any:
    return original() or ours.is_moving()


def _free_request(self: Any, ours: Any, original: Any, request: Any) -> Any:
    params, old = original(request), request.request_id
    self.finished_recving_kv_req_ids.discard(old)
    if old in self.requests:  # its blocks still move
        request.request_id = new = uuid.uuid4().hex
        (manager,) = self.kv_cache_manager.coordinator.single_type_managers
        for table in self.requests, manager.req_to_blocks, manager.num_cached_block:
            if old in table:
                table[new] = table.pop(old)
    return params


def _update_from_kv_xfer_finished(self: Any, ours: Any, original: Any, output: Any) -> None:
    # vLLM passes on only what every rank has reported, so a pull that failed on one has no mark.
    reported = output.finished_recving or set()
    marks = {tag + SUCCEEDED for tag in reported if ours.puller_of(tag)}
    failed = [ours.puller_of(mark.removesuffix(SUCCEEDED)) for mark in marks - reported]
    output.finished_recving = reported - marks
    original(output)
    for request in failed:
        if not request.is_finished():
            self.finished_recving_kv_req_ids.remove(request.request_id)
            self.kv_cache_manager.free(request)
            request.status = RequestStatus.WAITING
