"""An engine in this process: vLLM's real scheduler and the real connector, around no model.

In place of attention, each step checks every KV that a request would read. So a test fails as
soon as any request decodes from a wrong block.
"""

import concurrent.futures
import copy
import functools
import itertools
import threading
import time
import zlib
from types import SimpleNamespace
from unittest import mock

import tensord
import torch
from layouts import BLOCK, LAYOUTS, MLA_LAYOUTS
from tensord.vllm import TensordConnector
from tensord.vllm._ranks import Ranks
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

LAYERS, WIDTH, PATIENCE = 4, 16, 60
_ids = itertools.count()
_rank = threading.local()
_connect = tensord.connect

init_none_hash(sha256)


def on_ranks(daemons, work):
    """Runs `work(rank)` in a thread for each rank, which connects to that rank's daemon."""
    barrier, values = threading.Barrier(len(daemons)), [None] * len(daemons)

    def gather(rank, value):
        values[rank] = value
        barrier.wait(PATIENCE)
        seen = list(values)
        barrier.wait(PATIENCE)
        return seen

    def run(rank):
        _rank.ranks = Ranks(rank, len(daemons), functools.partial(gather, rank))
        _rank.socket = daemons[rank].socket
        return work(rank)

    with (
        mock.patch.object(Ranks, "of_engine", lambda: _rank.ranks),
        mock.patch("tensord.connect", lambda **options: _connect(_rank.socket, **options)),
        concurrent.futures.ThreadPoolExecutor(len(daemons)) as pool,
    ):
        return list(pool.map(run, range(len(daemons))))


@functools.cache
def config_of(folder):
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "swap_space": 0}
    return EngineArgs(folder, dtype="float32", max_model_len=256, **options).create_engine_config()


def kv_of(tokens, layer, heads):
    """As (keys or values, token, head, width). Each depends on all tokens so far."""
    sums = itertools.accumulate(
        tokens, lambda crc, token: zlib.crc32(b"%d" % token, crc), initial=0
    )
    seeds = torch.tensor([each % 8191 + 1 for each in sums][1:])[:, None, None]
    inner = torch.tensor(heads)[:, None] * WIDTH + torch.arange(WIDTH)
    halves = [seeds * 2048 + (layer * 2 + half) * 256 + inner for half in (0, 1)]
    return torch.stack(halves).float()


class Worker:
    def __init__(self, config, rank, *, layout, heads, blocks):
        parallel = config.parallel_config
        stage, tp_rank = divmod(rank, parallel.tensor_parallel_size)
        count = config.model_config.get_num_kv_heads(parallel)
        first = tp_rank * heads // parallel.tensor_parallel_size
        self.heads = list(range(first, first + count))
        numbers = torch.arange(LAYERS).chunk(parallel.pipeline_parallel_size)[stage].tolist()
        layers = (LAYOUTS | MLA_LAYOUTS)[layout](len(numbers), blocks, count, WIDTH)
        self.layers = dict(zip(numbers, layers))
        # From 8 on, so that the order of their names is not that of the layers.
        caches = {f"layers.{8 + n}.attn": layer.cache for n, layer in self.layers.items()}
        backend = SimpleNamespace(get_name=lambda: "PLAIN")
        module = SimpleNamespace(num_kv_heads=count, get_attn_backend=lambda: backend)
        config.compilation_config.static_forward_context.update(dict.fromkeys(caches, module))
        self.connector = TensordConnector(config, KVConnectorRole.WORKER)
        self.connector._cache_config = SimpleNamespace(num_blocks=blocks)
        self.connector.register_kv_caches(caches)

    def compute(self, tokens, table, start, window):
        positions = torch.arange(len(tokens))
        where = torch.tensor(table)[positions // BLOCK], positions % BLOCK
        seen = slice(max(start - window + 1, 0) if window else 0, start)
        for number, layer in self.layers.items():
            for half, right in zip(layer.keys_and_values(), kv_of(tokens, number, self.heads)):
                assert torch.equal(half[where][seen], right[seen]), "it decodes from wrong blocks"
                half[where[0][start:], where[1][start:]] = right[start:]

    def exchange(self, orders):
        self.connector.bind_connector_metadata(orders)
        self.connector.start_load_kv(None)
        return KVConnectorOutput(*self.connector.get_finished(set()))


class Engine:
    """`daemons` has one for each rank. `computed` counts the tokens of each request."""

    def __init__(self, folder, daemons, *, pp=1, heads=4, blocks=32, window=None, **options):
        layout = options.pop("layout", "kv-first")
        self.window, self.config = window, copy.deepcopy(config_of(folder))
        self._configure(len(daemons) // pp, pp, heads, blocks, **options)
        self.workers = on_ranks(
            daemons,
            lambda rank: Worker(self.config, rank, layout=layout, heads=heads, blocks=blocks),
        )
        page = BLOCK, heads, WIDTH, torch.float32, False
        spec = specs.SlidingWindowSpec(*page, window) if window else specs.FullAttentionSpec(*page)
        cache = specs.KVCacheConfig(blocks, [], [specs.KVCacheGroupSpec(["layer"], spec)])
        grammars = SimpleNamespace(should_advance=lambda request: False)
        (self.scheduler,) = on_ranks(daemons[:1], lambda _: Scheduler(self.config, cache, grammars))
        self._aggregator = KVOutputAggregator(len(daemons))
        self.computed, self.params = {}, {}

    def _configure(self, tp, pp, heads, blocks, *, name="tiny", seats=8, chunk=256, **extra):
        config = self.config
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="TensordConnector",
            kv_connector_module_path="tensord.vllm",
            kv_role="kv_both",
            kv_connector_extra_config=extra,
        )
        config.parallel_config.tensor_parallel_size = tp
        config.parallel_config.pipeline_parallel_size = pp
        config.model_config.served_model_name = name
        config.model_config.hf_text_config.num_key_value_heads = heads
        config.cache_config.num_gpu_blocks = blocks
        config.scheduler_config.max_num_seqs = seats
        config.scheduler_config.max_num_batched_tokens = chunk

    def close(self):
        self.scheduler.shutdown()
        for worker in self.workers:
            worker.connector.shutdown()

    def add(self, prompt, params=None, *, tokens=2, name=None):
        name = name or f"request-{next(_ids)}"
        sampling = SamplingParams(max_tokens=tokens, extra_args={"kv_transfer_params": params})
        hasher = get_request_block_hasher(BLOCK, sha256)
        request = Request(name, prompt, sampling, None, None, block_hasher=hasher)
        self.computed[name] = 0
        self.scheduler.add_request(request)
        return name

    def prefill(self, prompt, *, lend=True, name=None):
        """Returns what a router would pass on. The step after that lends."""
        name = self.add(prompt, {"do_remote_decode": True}, tokens=1, name=name)
        run([self], lambda: name in self.params)
        if lend:
            self.step()
        return self.params.pop(name)

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def has(self, name):
        return name in self.scheduler.requests

    def blocks_in_use(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def is_empty(self):
        return not (
            self.blocks_in_use() or self.scheduler.requests or self.scheduler.has_requests()
        )

    def step(self):
        if not self.scheduler.has_requests():  # as in vLLM, an idle engine does nothing
            return
        batch = self.scheduler.schedule()
        names = list(batch.num_scheduled_tokens)
        sampled = [self._compute(name, batch.num_scheduled_tokens[name]) for name in names]
        indexes = {name: index for index, name in enumerate(names)}
        outputs = [
            ModelRunnerOutput(names, indexes, sampled, None, {}, [], report)
            for report in (each.exchange(batch.kv_connector_metadata) for each in self.workers)
        ]
        results = self.scheduler.update_from_output(batch, self._aggregator.aggregate(outputs))
        for result in results[0].outputs if results else ():
            if result.kv_transfer_params:
                self.params[result.request_id] = result.kv_transfer_params

    def _compute(self, name, count):
        request = self.scheduler.requests[name]
        (table,) = self.scheduler.kv_cache_manager.get_block_ids(name)
        end = request.num_computed_tokens
        for worker in self.workers:
            worker.compute(request.all_token_ids[:end], table, end - count, self.window)
        self.computed[name] += count
        return [7] if end == request.num_tokens else []


def run(engines, until=None, *, patience=PATIENCE):
    """Steps them until that holds, or else until all their blocks are free."""
    deadline = time.monotonic() + patience
    while not (until() if until else all(each.is_empty() for each in engines)):
        assert time.monotonic() < deadline, [each.scheduler.requests for each in engines]
        for engine in engines:
            engine.step()
