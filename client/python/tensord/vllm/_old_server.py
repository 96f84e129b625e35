"""Lets the HTTP server of vLLM 0.10 give back the lease of a request that it rejects.

The engine never sees such a request. Later servers tell it themselves.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from vllm.entrypoints.openai.protocol import ErrorResponse
from vllm.entrypoints.openai.serving_chat import OpenAIServingChat
from vllm.entrypoints.openai.serving_completion import OpenAIServingCompletion

import tensord

from ._lease import Lease

_client = functools.cache(tensord.connect)


def extend() -> None:
    chat, completion = OpenAIServingChat, OpenAIServingCompletion
    chat.create_chat_completion = _giving_back(chat.create_chat_completion)
    completion.create_completion = _giving_back(completion.create_completion)


def _giving_back(serve: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(serve)
    async def call(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        response = await serve(self, request, *args, **kwargs)
        params = request.kv_transfer_params or {}
        if isinstance(response, ErrorResponse) and params.get("do_remote_prefill"):
            transfer = (await self.engine_client.get_vllm_config()).kv_transfer_config
            if transfer and transfer.kv_connector == "TensordConnector":
                with contextlib.suppress(tensord.Error, ValueError):
                    Lease.of(params).give_back(_client())
        return response

    return call
