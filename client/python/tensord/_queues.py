"""The part of a client that pushes to queues and pulls from them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from . import _dtypes
from ._content import Content
from ._devices import Device
from ._dtypes import Framework
from ._futures import in_background
from ._refs import Loan, Priority, Received, Ref, hosts_of, received_of, ref_of, with_warning
from ._steps import Request, Started, Steps, blocking
from ._table import Table
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Op


class Queues(Table):
    def _push(
        self,
        name: str,
        value: Any,
        *,
        max_unread: int | None = None,
        timeout: float | None = None,
        ttl: float | None = None,
        lend: bool = False,
        dtype: Any = None,
        metadata: bytes | None = None,
        checksum: bool = False,
        namespace: str | None = None,
    ) -> Request[Ref]:
        """Adds a tensor or a tree to this host's part of a queue, for one consumer to `pull`.

        While `max_unread` of this client's items are unread it waits, for `timeout` or else for
        ever. The other options are those of `publish`.
        """
        if max_unread is not None and max_unread < 1:
            raise InvalidArgumentError(f"`max_unread` cannot be {max_unread}")
        content = Content(self._connection, value, lend=lend, dtype=dtype)
        if content.has_shards:
            raise InvalidArgumentError("an item of a queue cannot hold shards")
        value_of: Any = functools.partial(Loan, self) if lend else ref_of
        push = self._connection.push
        if content.fence:
            push = self._with_gpu(push, content, lend)
            value_of = functools.partial(with_warning, value_of)
        op = push(
            site=self._here(),
            namespace=namespace,
            name=name,
            content=content.view,
            group=None if content.items is None else (content.items, None, content.tree, None),
            ttl=ttl,
            lend=lend,
            metadata=metadata,
            checksum=checksum,
            max_unread=max_unread or 0,
            timeout=timeout,
        )
        return op, value_of, bool(max_unread)  # attended, so that it outlives a dropped future

    push = blocking(_push)
    push_async = in_background(_push)

    def _pull(
        self,
        hosts: Iterable[str] | str,
        name: str,
        *,
        timeout: float | None = None,
        wait: bool = True,
        details: bool = False,
        confirm: bool = True,
        checksum: bool = False,
        priority: Priority = "normal",
        framework: Framework | None = None,
        device: Any = None,
        namespace: str | None = None,
    ) -> Started[Any]:
        """Takes one item from a queue. The hosts take turns, and those that are down are skipped.

        With `confirm=False` the item stays with its producer until the result's `confirm()`. It
        goes to another consumer if this one dies first, calls `give_back()`, or drops the result.
        """
        if not (confirm or details):
            raise InvalidArgumentError("`confirm=False` needs `details=True`, for its confirm()")
        value_of = functools.partial(_dtypes.wrap_result, self._choose(framework))
        pull = self._connection.pull
        if target := self._device(device, framework):
            pull = functools.partial(pull, for_gpu=True)
        op = pull(
            site=self._here(),
            namespace=namespace,
            name=name,
            hosts=hosts_of(hosts),
            timeout=timeout,
            checksum=checksum,
            priority=priority,
            no_wait=not wait,
            is_left_open=not confirm,
            timed=details,
        )
        if target:
            return self._to_device(op, target, timeout, details, confirm)
        return (
            op,
            functools.partial(_pulled, self, value_of, confirm) if details else value_of,
            False,
        )

    def _to_device(
        self, read: Op, device: Device, timeout: float | None, details: bool, confirm: bool
    ) -> Steps[Any]:
        yield read
        value = yield from device.upload(self._connection, read, timeout)
        return _pulled(self, lambda _: value, confirm, read) if details else value

    pull = blocking(_pull)
    pull_async = in_background(_pull)


def _pulled(client: Queues, value_of: Any, is_confirmed: bool, read: Op) -> Received:
    got = received_of(value_of(read), read)
    if not is_confirmed:
        got._unconfirmed = read, client  # freeing the client would give the item back
    return got
