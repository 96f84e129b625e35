"""The connector in the scheduler: it decides which blocks move, and who may reuse them when.

At decode, a request is `_queued` until it has blocks, and then `_pulling` until every rank has
ended its pull. It holds its lease in both states. At prefill, a finished request is `_lending`.
"""

from __future__ import annotations

import logging
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

import tensord

from . import _identity
from ._lease import Keeper, Lease
from ._orders import REPORTS_LOAD_ERRORS, Move, Orders, roster_name, seconds_of

_NULL_BLOCK = 0  # stands for blocks that a sliding window has left behind
_COMPLETE = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED

_log = logging.getLogger("vllm.tensord")


class _Queued(NamedTuple):
    lease: Lease
    tokens: int  # that prefill has
    usable: int  # of those


class _Pulling(NamedTuple):
    request: Any
    lease: Lease


class Scheduler:
    def __init__(self, config: Any) -> None:
        self._block_size = config.cache_config.block_size
        self._tp_size = config.parallel_config.tensor_parallel_size
        self._td = tensord.connect(process="vllm scheduler")
        self._keeper = Keeper(self._td, seconds_of(config, "kv_lease_duration"))
        roster = self._td.receive("local", roster_name(config), wait=False)
        self._engine, self._hosts = roster["engine"], roster["hosts"]
        self._queued: dict[str, _Queued] = {}  # by request id; the others are by tag
        self._pulling: dict[str, _Pulling] = {}
        self._lending: dict[str, Any] = {}
        self._to_lend: list[tuple[Any, Lease, Sequence[int], int, int]] = []
        self._local_tokens = 0
        self._orders = Orders()

    def close(self) -> None:
        self._keeper.stop()
        self._td.close()

    def is_moving(self) -> bool:
        return bool(self._pulling or self._lending)

    def puller_of(self, tag: str) -> Any:
        return self._pulling[tag].request if tag in self._pulling else None

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        # Only now, since the weights may have been updated after these requests finished.
        orders.lend, self._to_lend = [self._move(*each) for each in self._to_lend], []
        return orders

    def admit(self, request: Any) -> None:
        """Takes on the request's lease, if it has one. A second call does nothing."""
        params = _params_of(request)
        if not params.get("do_remote_prefill"):
            return
        request.kv_transfer_params = {**params, "do_remote_prefill": False}
        try:
            lease = Lease.of(params)
        except ValueError as error:
            _log.error("request %r is computed here: %s", request.request_id, error)
            return
        length, tokens = len(request.prompt_token_ids or ()), params.get("remote_num_tokens")
        if not isinstance(tokens, int) or tokens <= 0:
            tokens = length
        # The last token is computed here, for its logits. If a router has made the prompt longer,
        # only whole blocks count, since vLLM 0.10 takes every block that was pulled to be full.
        usable = length - 1 if tokens >= length - 1 else tokens - tokens % self._block_size
        self._keeper.hold(lease)
        self._queued[request.request_id] = _Queued(lease, tokens, usable)

    def will_pull(self, request: Any) -> bool:
        self.admit(request)
        return request.request_id in self._queued

    def tokens_to_pull(self, request: Any, local_tokens: int) -> int:
        self.admit(request)
        self._local_tokens = local_tokens  # `allocated` follows at once, if there is room
        queued = self._queued.get(request.request_id)
        return max(queued.usable - local_tokens, 0) if queued else 0

    def allocated(self, request: Any, blocks: Any, tokens_to_pull: int) -> None:
        if not (queued := self._queued.pop(request.request_id, None)):
            return
        if not tokens_to_pull:
            self._keeper.let_go(queued.lease)
            return
        table = blocks.get_block_ids()[0][: self._blocks_for(queued.usable)]
        first = self._local_tokens // self._block_size
        move = self._move(request, queued.lease, table, first, queued.tokens)
        self._orders.pull.append(move)
        self._pulling[move.tag] = _Pulling(request, queued.lease)

    def finished(self, request: Any, table: Sequence[int]) -> tuple[bool, dict[str, Any] | None]:
        """Whether its blocks are still in use, and what to tell decode."""
        self.admit(request)
        if queued := self._queued.pop(request.request_id, None):
            self._keeper.let_go(queued.lease)
        if (tag := _tag_of(request)) in self._pulling:
            self._orders.cancel.append(tag)
            return True, None
        if tag in self._lending:  # some releases finish a request again when it is aborted
            return True, None
        tokens = len(request.prompt_token_ids or ())
        is_wanted = _params_of(request).get("do_remote_decode") and request.status in _COMPLETE
        if not (is_wanted and tokens and table):
            return False, None
        lease = Lease(self._engine, uuid.uuid4().hex, self._hosts)
        self._to_lend.append((request, lease, table[: self._blocks_for(tokens)], 0, tokens))
        self._lending[tag] = request
        return True, {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": list(table),
            "remote_num_tokens": tokens,
            **lease.params(self._tp_size),
        }

    def settle(self, output: Any) -> None:
        """Turns the tags that all ranks have reported into the ids that vLLM acts on.

        Every release of vLLM frees a request that has "finished sending", so an aborted pull is
        reported as that.
        """
        if output.finished_sending:
            output.finished_sending = {
                self._lending.pop(tag).request_id if tag in self._lending else tag
                for tag in output.finished_sending
            }
        for tag in self._pulling.keys() & (output.finished_recving or ()):
            request, lease = self._pulling.pop(tag)
            self._keeper.let_go(lease)
            output.finished_recving.remove(tag)
            if request.is_finished():
                output.finished_sending = {*(output.finished_sending or ()), request.request_id}
            else:
                output.finished_recving.add(request.request_id)

    def _blocks_for(self, tokens: int) -> int:
        return int(-(-tokens // self._block_size))

    def _move(
        self, request: Any, lease: Lease, table: Sequence[int], first: int, tokens: int
    ) -> Move:
        while first < len(table) and table[first] == _NULL_BLOCK:
            first += 1
        total, prompt = self._blocks_for(tokens), _identity.of_prompt(request, tokens)
        return Move(_tag_of(request), lease, list(table[first:]), first, total, prompt)


def _params_of(request: Any) -> dict[str, Any]:
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def _tag_of(request: Any) -> str:
    """vLLM 0.10 lets a client use an id again while its last request's blocks still move."""
    if REPORTS_LOAD_ERRORS:
        return str(request.request_id)
    unique = f"{request.request_id}#{uuid.uuid4().hex[:12]}"
    return str(vars(request).setdefault("_tensord_tag", unique))
