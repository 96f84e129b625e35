"""What prefill and decode must have in common for one to use the other's blocks."""

from __future__ import annotations

import array
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import tensord

# The step of this process's weights. Those from files count as step 0.
weights_step = "0"

_POSITION_SETTINGS = "rope_theta", "rope_scaling", "rope_parameters", "sliding_window"


def of_engine(config: Any, layout: str) -> dict[str, str]:
    model = config.model_config
    positions = [getattr(model.hf_text_config, each, None) for each in _POSITION_SETTINGS]
    facts = {
        "model": model.served_model_name,
        "revision": model.revision,
        "architecture": model.architectures,
        "dtype": model.dtype,
        "quantization": model.quantization,
        "position encoding": json.dumps(positions, sort_keys=True, default=str),
        "block size": config.cache_config.block_size,
        "cache dtype": config.cache_config.cache_dtype,
        "cache layout": layout,
    }
    return {key: _short(str(value)) for key, value in facts.items()}


def of_prompt(request: Any, tokens: int) -> str:
    """All of a request that the KV of its first `tokens` depends on.

    The salt also sets apart a request that began before an update of the weights.
    """
    adapter = request.lora_request and request.lora_request.lora_name
    media = [each.identifier for each in request.mm_features or ()]
    digest = hashlib.sha256(array.array("q", request.prompt_token_ids[:tokens]))
    digest.update(json.dumps([adapter, media, request.cache_salt]).encode())
    return f"{tokens} tokens, {digest.hexdigest()[:32]}"


def of_blocks(engine: Mapping[str, str], prompt: str) -> dict[str, str]:
    return {**engine, "step of the weights": weights_step, "prompt": prompt}


def check(own: Mapping[str, str], metadata: bytes) -> None:
    theirs = json.loads(metadata)
    if differences := [
        f"its {key} is {theirs.get(key)!r}, and this engine's is {value!r}"
        for key, value in own.items()
        if theirs.get(key) != value
    ]:
        raise tensord.FailedPreconditionError(f"prefill does not fit: {'; '.join(differences)}")


def _short(text: str) -> str:
    """All facts together have to fit in a publication's metadata."""
    if len(text) <= 300:
        return text
    return f"{text[:280]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"
