"""A small transformer for the examples. It can keep its keys and values in a paged cache."""

import math
from typing import Protocol

import torch
from torch import nn

VOCABULARY, WIDTH, HEADS, LAYERS, POSITIONS = 96, 32, 4, 4, 64


class KeysAndValues(Protocol):
    def extend(self, keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]: ...


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: torch.Tensor, cache: KeysAndValues | None = None) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(-3)
        if cache is not None:
            k, v = cache.extend(k, v)
        scores = torch.einsum("...qhd,...khd->...hqk", q, k) / math.sqrt(q.shape[-1])
        new, total = scores.shape[-2:]
        future = torch.ones(new, total, dtype=torch.bool).triu(total - new + 1)
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        return self.out(torch.einsum("...hqk,...khd->...qhd", weights, v).flatten(-2))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.up(x).relu())


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attn, self.attn_norm = Attention(width), nn.LayerNorm(width)
        self.mlp, self.mlp_norm = FeedForward(width), nn.LayerNorm(width)

    def forward(self, x: torch.Tensor, cache: KeysAndValues | None = None) -> torch.Tensor:
        x = x + self.attn(self.attn_norm(x), cache)
        return x + self.mlp(self.mlp_norm(x))


class Embedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(POSITIONS, width)

    def forward(self, tokens: torch.Tensor, start: int = 0) -> torch.Tensor:
        return self.tokens(tokens) + self.positions(torch.arange(tokens.shape[-1]) + start)


class Transformer(nn.Module):
    """The same seed gives the same weights in every process."""

    def __init__(self, width: int = WIDTH, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = Embedding(width)
        self.layers = nn.ModuleList(Block(width) for _ in range(LAYERS))
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def random_tokens(seed: int, *shape: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))
