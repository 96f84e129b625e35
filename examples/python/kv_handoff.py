"""Prefill hands a paged KV cache to decode, layer by layer, with no copy on either side.

    python kv_handoff.py                  both roles here, with private daemons
    python kv_handoff.py prefill          on one host,
    python kv_handoff.py decode PEER      and on another

Prefill's pool holds only one request, so each must give its blocks back before the next can start.
"""

import argparse
import random
import subprocess
import sys

import tensord
import torch
from model import HEADS, LAYERS, WIDTH, Transformer, random_tokens

BLOCK_TOKENS, NEW_TOKENS = 4, 8
PROMPTS = {
    name: random_tokens(length, length)
    for name, length in {"cancelled": 21, "declined": 24, "long": 23, "short": 10}.items()
}


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Pool:
    """Keys and values of every layer, in shared memory, and the blocks that are free."""

    def __init__(self, td: tensord.Client, blocks: int) -> None:
        shape = blocks, BLOCK_TOKENS, HEADS, WIDTH // HEADS
        self.layers = [[td.empty(shape).zero_() for _ in "kv"] for _ in range(LAYERS)]
        self.free = random.Random(blocks).sample(range(blocks), blocks)

    def take(self, tokens: int) -> list[int]:
        return [self.free.pop() for _ in range(blocks_for(tokens))]


class Cache:
    """One request's part of one layer, which holds `length` tokens."""

    def __init__(self, buffers: list[torch.Tensor], table: list[int], length: int) -> None:
        self.buffers, self.table, self.length = buffers, torch.tensor(table), length

    def extend(self, keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
        start, self.length = self.length, self.length + len(keys)
        positions = torch.arange(start, self.length)
        blocks = self.table[positions.div(BLOCK_TOKENS, rounding_mode="floor")]
        for buffer, new in zip(self.buffers, (keys, values)):
            buffer[blocks, positions % BLOCK_TOKENS] = new
        return [buffer[self.table].flatten(0, 1)[: self.length] for buffer in self.buffers]


def prefill(td: tensord.Client, model: Transformer, timeout: float) -> None:
    pool = Pool(td, max(blocks_for(len(prompt)) for prompt in PROMPTS.values()))
    td.clear("kv/")
    for request, prompt in PROMPTS.items():
        table, loans = pool.take(len(prompt)), []
        with td.producing(f"kv/{request}/"):
            x = model.embedding(prompt)
            for number, (layer, buffers) in enumerate(zip(model.layers, pool.layers)):
                x = layer(x, Cache(buffers, table, 0))
                # This layer moves while the next is computed.
                blocks = tensord.Blocks(buffers, table)
                loans.append(td.publish(f"kv/{request}/{number}", blocks, lend=True))
            td.publish(f"kv/{request}/token", model.head(x[-1]).argmax())
        if request == "cancelled":
            td.abort(f"kv/{request}/", tensord.CancelledError("the user hung up"))
        reasons = {loan.released.result(timeout) for loan in loans}
        pool.free += table
        print(f"prefill: {request}: {len(table)} blocks came back, {'/'.join(reasons)}", flush=True)


def take_over(
    td: tensord.Client, peer: str, request: str, pool: Pool, table: list[int], timeout: float
) -> torch.Tensor:
    """Scatters the prompt's blocks to this side's block numbers, and returns the first token."""
    mine = table[: blocks_for(len(PROMPTS[request]))]
    names = [f"kv/{request}/{part}" for part in (*range(LAYERS), "token")]
    outs = [*(tensord.Blocks(buffers, mine) for buffers in pool.layers), None]
    arriving = [td.receive_async(peer, n, out=out, timeout=timeout) for n, out in zip(names, outs)]
    for future in arriving:
        future.exception()  # the blocks may be used again only when all have ended
    return [future.result() for future in arriving][-1]


def generate(
    model: Transformer, pool: Pool, table: list[int], length: int, token: torch.Tensor
) -> list[int]:
    caches = [Cache(buffers, table, length) for buffers in pool.layers]
    tokens = [int(token)]
    while len(tokens) < NEW_TOKENS:
        x = model.embedding(torch.tensor(tokens[-1:]), caches[0].length)
        for layer, cache in zip(model.layers, caches):
            x = layer(x, cache)
        tokens.append(int(model.head(x[-1]).argmax()))
    return tokens


def single_process(model: Transformer, prompt: torch.Tensor) -> list[int]:
    """The same tokens, with no cache at all."""
    tokens: list[int] = prompt.tolist()
    for _ in range(NEW_TOKENS):
        tokens.append(int(model(torch.tensor(tokens))[-1].argmax()))
    return tokens[len(prompt) :]


def decode(td: tensord.Client, model: Transformer, peer: str, timeout: float) -> None:
    pool = Pool(td, 20)
    for part in (*range(LAYERS), "token"):
        td.decline(peer, f"kv/declined/{part}", timeout=timeout)
    for request in "cancelled", "long", "short":
        prompt = PROMPTS[request]
        table = pool.take(len(prompt) + NEW_TOKENS)
        try:
            token = take_over(td, peer, request, pool, table, timeout)
            tokens = generate(model, pool, table, len(prompt), token)
            assert tokens == single_process(model, prompt)
            print(f"decode: {request}: the same tokens as one process: {tokens}", flush=True)
        except tensord.CancelledError as error:
            print(f"decode: {request}: {error.message}", flush=True)
        finally:
            pool.free += table


def both(timeout: float) -> int:
    with tensord.private_daemon() as first, tensord.private_daemon() as second:
        command = [sys.executable, __file__, "decode", first.address, "--socket", second.socket]
        with first.connect() as td, subprocess.Popen(command) as decoder:
            prefill(td, Transformer(), timeout)
        return decoder.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("role", nargs="?", choices=["prefill", "decode"])
    parser.add_argument("peer", nargs="?", default="local", help="for decode: prefill's host")
    parser.add_argument("--socket", help="of this host's daemon")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    if options.role is None:
        sys.exit(both(options.timeout))
    with tensord.connect(options.socket) as td:
        if options.role == "prefill":
            prefill(td, Transformer(), options.timeout)
        else:
            decode(td, Transformer(), options.peer, options.timeout)


if __name__ == "__main__":
    main()
