"""Two real servers, joined by flags alone, give the tokens of one process."""

import concurrent.futures
import os
import signal

import pytest
from servers import CONNECTOR, TOKENS, WEIGHTS, checked, wait_until
from tiny_llama import greedy, new_model, prompt


@pytest.mark.parametrize(
    ("prefill_size", "decode_size", "layout"),
    [
        (1, 2, "kv-first"),
        pytest.param(2, 1, "BLHNC", marks=pytest.mark.thorough),
        pytest.param(2, 2, "blocks-first-HND", marks=pytest.mark.thorough),
    ],
)
def test_prefill_and_decode(serve, start_daemon, hosts, llama, prefill_size, decode_size, layout):
    with start_daemon() as prefill_host:
        prefill = serve(prefill_host, *CONNECTOR, *WEIGHTS, tp=prefill_size, layout=layout)
        decode = serve(hosts[1], *CONNECTOR, tp=decode_size, layout=layout)
        prefill.wait_until_ready()
        decode.wait_until_ready()
        concurrent_requests(prefill, decode, llama.model)
        aborted_and_rejected_requests(prefill, decode)
        control_with_other_weights_at_prefill(prefill, decode, llama.model, hosts[2])
        prefill_killed_on_the_way(prefill, prefill_host, decode, llama.model)


def wait_until_empty(*servers):
    """Leases last an hour here, so none can have run out."""
    for server in servers:
        wait_until(lambda each=server: not each.blocks_in_use(), "an empty block pool")


def concurrent_requests(prefill, decode, model):
    prompts = [prompt(seed, 5 + 13 * seed) for seed in range(10)]
    prompts += [prompts[-1][:70] + prompt(seed, 30) for seed in (10, 11)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda each: decode.complete(each, prefill.prefill(each)), prompts))
    assert results == [(greedy(model, each, TOKENS), len(each) - 1) for each in prompts]
    wait_until_empty(prefill, decode)


def aborted_and_rejected_requests(prefill, decode):
    prompts = [prompt(seed, 40) for seed in range(20, 27)]
    leases = [prefill.prefill(each) for each in prompts]
    wait_until(lambda: prefill.blocks_in_use() == 3 * 7, "the leases to show")
    assert decode.send(prompts.pop(), leases.pop(), tokens=5000).status_code == 400
    streams = [decode.send(*each, tokens=2000, stream=True) for each in zip(prompts[:4], leases)]
    wait_until(lambda: decode.metric("num_requests_running") == 4, "all seats to be taken")
    queued = [decode.send(*each, stream=True) for each in zip(prompts[4:], leases[4:])]
    wait_until(lambda: decode.metric("num_requests_waiting") == 2, "a queue")
    wait_until(lambda: prefill.blocks_in_use() == 3 * 2, "only the queued leases to be left")
    for stream in *queued, *streams:
        stream.close()
    wait_until_empty(prefill, decode)


def control_with_other_weights_at_prefill(prefill, decode, model, trainer_host):
    """Decode really uses the blocks, so wrong ones show in its tokens."""
    with trainer_host.connect() as td:
        for weights, seed in (new_model(1), 30), (model, 31):
            td.publish("control", weights.state_dict(), keep=True)
            checked(prefill.update(hosts=[td.address], name="control"))
            td.drop("control")
            tokens, _ = decode.complete(prompt(seed, 40), prefill.prefill(prompt(seed, 40)))
            assert (tokens == greedy(model, prompt(seed, 40), TOKENS)) == (weights is model)


def prefill_killed_on_the_way(prefill, prefill_host, decode, model):
    prompts = [prompt(seed, 50) for seed in range(40, 45)]
    right = [greedy(model, each, TOKENS) for each in prompts]
    leases = [prefill.prefill(each) for each in prompts[:4]]
    with prefill_host.connect() as td:
        lent = len(leases) * leases[0]["tp_size"]
        wait_until(lambda: len(td.ls("vllm/kv/")) == lent, "loans")
    prefill.kill()
    # What a CPU has lent outlives its process.
    assert decode.complete(prompts[0], leases[0]) == (right[0], 49)
    os.kill(prefill_host.pid, signal.SIGSTOP)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            pulls = pool.map(decode.complete, prompts[1:3], leases[1:3])
            wait_until(lambda: decode.metric("num_requests_waiting") == 2, "the pulls to begin")
            assert decode.complete(prompts[4]) == (right[4], 0)
        finally:
            os.kill(prefill_host.pid, signal.SIGKILL)
    assert list(pulls) == [(right[1], 0), (right[2], 0)]
    assert decode.complete(prompts[3], leases[3]) == (right[3], 0)
    assert f"no KV from '{prefill_host.address}'" in decode.log()
    wait_until_empty(decode)
