"""What can happen to a request on its way from prefill to decode, with vLLM's real scheduler."""

import json
import os
import random
import signal
import time
from types import SimpleNamespace

import pytest
import tensord
from layouts import BLOCK
from simulated import LAYERS, WIDTH, run
from support import frozen
from tensord.vllm import _identity, _kv_scheduler, _kv_worker, _prefix_cache
from tensord.vllm._lease import Lease
from tiny_llama import prompt
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import RequestStatus

PROMPT = prompt(1, 53)
LONG = {"kv_lease_duration": 3600}  # so that only decode can have freed a block


@pytest.fixture
def prefill(simulate, hosts):
    return simulate(hosts[0], hosts[0], **LONG)


@pytest.fixture
def decode(simulate, hosts):
    return simulate(hosts[1], hosts[1], **LONG)


def computed(prefill, decode, tokens, params):
    name = decode.add(tokens, params, tokens=1)
    run([prefill, decode])
    return decode.computed[name]


def run_for(seconds, *engines):
    end = time.monotonic() + seconds
    run(engines, lambda: time.monotonic() > end)


@pytest.mark.parametrize("length", [1, 2, 16, 17, 18, 32, 255])
def test_decode_computes_only_the_last_token(prefill, decode, length):
    assert computed(prefill, decode, prompt(2, length), prefill.prefill(prompt(2, length))) == 1


def test_the_parameters_are_those_of_nixl(prefill, decode, hosts):
    params = json.loads(json.dumps(prefill.prefill(PROMPT)))
    assert set(params) == {
        *("do_remote_prefill", "do_remote_decode", "remote_block_ids", "remote_engine_id"),
        *("remote_request_id", "remote_host", "remote_port", "remote_num_tokens"),
        *("tp_size", "pp_size"),
    }
    assert f"{params['remote_host']}:{params['remote_port']}" == hosts[0].address
    del params["remote_num_tokens"], params["pp_size"]
    params["remote_port"] = str(params["remote_port"])
    assert computed(prefill, decode, PROMPT, params) == 1


def test_an_ipv6_address_survives_the_parameters():
    lease = Lease("engine", "request", ("[2001:db8::1]:7470",))
    assert lease.params(1)["remote_host"] == "2001:db8::1"
    assert Lease.of(lease.params(1)) == lease


def test_decode_may_ask_before_prefill_has_lent(prefill, decode):
    name = decode.add(PROMPT, prefill.prefill(PROMPT, lend=False), tokens=1)
    run_for(0.1, decode)
    run([prefill, decode])
    assert decode.computed[name] == 1


@pytest.mark.parametrize(("shared", "blocks"), [(0, 4), (40, 2), (48, 1)])
def test_blocks_that_decode_has_do_not_move(simulate, hosts, shared, blocks):
    prefill, decode = simulate(hosts[0]), simulate(hosts[1], hosts[1])
    decode.add([*PROMPT[:shared], 2, 2])
    run([decode])
    with hosts[1].connect() as td:
        before = td.status()["counters"]["tcp_received_bytes"]
        assert computed(prefill, decode, PROMPT, prefill.prefill(PROMPT)) == 1
        moved = td.status()["counters"]["tcp_received_bytes"] - before
    assert moved // (LAYERS * 2 * BLOCK * 4 * WIDTH * 4) == blocks


def test_a_prompt_that_decode_has_whole_is_given_back(prefill, decode):
    decode.add(PROMPT[:49])
    run([decode])
    assert computed(prefill, decode, PROMPT[:49], prefill.prefill(PROMPT[:49])) == 1


@pytest.mark.parametrize(("added", "expected"), [(1, 1), (4, 9)])
def test_a_router_may_add_tokens(prefill, decode, added, expected):
    assert computed(prefill, decode, PROMPT + [5] * added, prefill.prefill(PROMPT)) == expected


@pytest.mark.parametrize("other", [prompt(2, 53), PROMPT[:40], [*PROMPT[:-1], 2]])
def test_the_blocks_of_another_prompt_are_refused(prefill, decode, log, other):
    assert computed(prefill, decode, other, prefill.prefill(PROMPT)) == len(other)
    assert "its prompt is '53 tokens" in log.text


def test_the_blocks_of_other_weights_are_refused(prefill, decode, log, monkeypatch):
    params = prefill.prefill(PROMPT)
    monkeypatch.setattr(_identity, "weights_step", "7")
    assert computed(prefill, decode, PROMPT, params) == 53
    assert "its step of the weights is '0', and this engine's is '7'" in log.text


def test_blocks_from_before_an_update_are_not_lent_as_new(prefill, decode):
    params = prefill.prefill(PROMPT, lend=False)
    _prefix_cache.reset(prefill.scheduler)
    assert computed(prefill, decode, PROMPT, params) == 53


@pytest.mark.parametrize(
    "change",
    [
        {"remote_host": None},
        {"remote_host": "no host"},
        {"remote_port": "x"},
        {"remote_port": 1 << 70},
        {"remote_engine_id": 5},
        {"remote_request_id": "x" * 600},
        {"remote_request_id": "a\0\ud800"},
        {"remote_hosts": [1, 2]},
        {"remote_num_tokens": 1 << 70},
        {"tp_size": 0},
        {"tp_size": 1 << 40},
    ],
    ids=lambda change: ascii(change)[:40],
)
def test_bad_parameters_cost_only_a_recomputation(prefill, decode, log, change):
    name = decode.add(PROMPT, prefill.prefill(PROMPT) | change, tokens=1)
    run([decode])
    assert decode.computed[name] == 53
    assert name in log.text


def test_a_request_that_is_aborted_in_the_queue(prefill, decode):
    decode.abort(decode.add(PROMPT, prefill.prefill(PROMPT)))
    assert prefill.blocks_in_use() == 4
    run([prefill])


def test_a_request_that_is_aborted_during_its_pull(prefill, decode, hosts):
    name = decode.add(PROMPT, prefill.prefill(PROMPT))
    with frozen(hosts[0]):
        decode.step()
        decode.abort(name)
        assert decode.blocks_in_use() == 4  # until nothing can write to them
        run([decode])
    run([prefill])


def test_a_request_that_is_aborted_at_prefill(simulate, hosts):
    prefill = simulate(hosts[0], chunk=16)
    name = prefill.add(PROMPT, {"do_remote_decode": True}, tokens=1)
    prefill.step()
    prefill.abort(name)
    assert prefill.blocks_in_use() == 0


def test_an_abort_after_prefills_answer_spoils_nothing(prefill, decode):
    params = prefill.prefill(PROMPT, name="late")
    prefill.abort("late")
    assert prefill.blocks_in_use() == 4
    assert computed(prefill, decode, PROMPT, params) == 1


def test_an_id_is_used_again_while_its_blocks_move(prefill, decode):
    first, second = (prefill.prefill(prompt(seed, 40), name="same") for seed in (3, 4))
    decode.add(prompt(3, 40), first, name="same")
    run([decode], lambda: decode.scheduler.finished_recving_kv_req_ids)
    decode.abort("same")
    decode.add(prompt(4, 40), second, name="same", tokens=1)
    run([prefill, decode])
    assert decode.computed["same"] == 1


def test_several_samples_share_one_lease(prefill, simulate, hosts):
    decode, params = simulate(hosts[1], seats=1), prefill.prefill(PROMPT)
    names = [decode.add(PROMPT, params, tokens=1) for _ in range(3)]
    run([prefill, decode])
    assert [decode.computed[name] for name in names] == [1, 1, 1]


def test_a_preempted_request_holds_nothing_at_prefill(prefill, simulate, hosts):
    decode = simulate(hosts[1], blocks=10)
    names = [decode.add(prompt(n, 53), prefill.prefill(prompt(n, 53)), tokens=40) for n in (3, 4)]
    requests = [decode.scheduler.requests[name] for name in names]
    run([decode], lambda: any(each.status == RequestStatus.PREEMPTED for each in requests))
    run([prefill])
    run([decode])
    assert sorted(decode.computed[name] > 40 for name in names) == [False, True]


def test_a_queued_request_keeps_its_lease_and_an_unclaimed_one_ends(simulate, hosts, log):
    prefill = simulate(hosts[0], hosts[0], kv_lease_duration=2)
    decode = simulate(hosts[1], seats=1, kv_lease_duration=2)
    decode.add(prompt(5, 20))
    decode.step()  # it takes the one seat
    queued = decode.add(PROMPT, prefill.prefill(PROMPT), tokens=1)
    unclaimed = prefill.prefill(prompt(6, 20))
    run([prefill], lambda: prefill.blocks_in_use() == 4)
    run_for(1, prefill)
    late = decode.add(prompt(6, 20), unclaimed, tokens=1)
    run([prefill, decode])
    assert (decode.computed[queued], decode.computed[late]) == (1, 20)
    assert "no KV from" in log.text.partition("the lease of the blocks has ended: expired")[2]


def test_a_dead_host_costs_only_its_own_requests(prefill, decode, simulate, start_daemon, log):
    with start_daemon() as daemon:
        doomed = simulate(daemon)
        decode.add([*prompt(7, 53)[:20], 2])
        run([decode])
        lost = decode.add(prompt(7, 53), doomed.prefill(prompt(7, 53)), tokens=1)
        with frozen(daemon):
            other = decode.add(PROMPT, prefill.prefill(PROMPT), tokens=1)
            run([prefill, decode], lambda: not decode.has(other))
            assert decode.has(lost)
            os.kill(daemon.pid, signal.SIGKILL)
        run([prefill, decode, doomed])
    assert (decode.computed[other], decode.computed[lost]) == (1, 53 - BLOCK)
    assert daemon.address in log.text


def test_a_prefill_that_dies_before_it_lends_is_not_waited_for(prefill, decode, log):
    name = decode.add(PROMPT, prefill.prefill(PROMPT, lend=False), tokens=1)
    decode.step()
    prefill.close()
    run([decode])
    assert decode.computed[name] == 53
    assert "the producer closed its connection" in log.text


def test_a_pull_that_fails_on_one_rank_is_recomputed(prefill, simulate, hosts, start_daemon):
    with start_daemon() as daemon:
        decode = simulate(hosts[1], daemon)
    assert computed(prefill, decode, PROMPT, prefill.prefill(PROMPT)) == 53


def test_blocks_behind_a_sliding_window_are_not_taken_for_kv(simulate, hosts):
    prefill, decode = simulate(hosts[0], window=20, chunk=16), simulate(hosts[1], window=20)
    assert computed(prefill, decode, PROMPT[:30], prefill.prefill(PROMPT[:30])) == 1
    params = prefill.prefill(prompt(8, 90))
    assert params["remote_block_ids"][0] == 0
    decode = simulate(hosts[1], window=20, kv_load_timeout=1)
    assert computed(prefill, decode, prompt(8, 90), params) == 90


@pytest.mark.parametrize("seed", range(3))
def test_random_traffic(simulate, hosts, seed):
    choose = random.Random(seed)
    prefill = simulate(hosts[0], hosts[0], blocks=256, layout="LBHNC", **LONG)
    decode = simulate(hosts[1], blocks=40, layout="LBHNC", seats=3, **LONG)
    names = []
    for _ in range(40):
        tokens = prompt(choose.randrange(3), choose.randrange(1, 70))
        params = prefill.prefill(tokens, lend=choose.random() < 0.5)
        if choose.random() < 0.2:
            tokens = prompt(9, len(tokens))
        names.append(decode.add(tokens, params, tokens=choose.randrange(1, 8)))
        for _ in range(choose.randrange(8)):
            choose.choice([prefill, decode, decode]).step()
        if choose.random() < 0.4:
            decode.abort(choose.choice(names[-3:]))
    run([prefill, decode])


def test_later_releases_get_request_ids_and_bad_blocks(prefill, simulate, hosts, monkeypatch):
    """Calls the connector as their schedulers do."""
    good, bad = prefill.prefill(PROMPT), prefill.prefill(prompt(2, 53))
    for module in _kv_scheduler, _kv_worker:
        monkeypatch.setattr(module, "REPORTS_LOAD_ERRORS", True)
    decode = simulate(hosts[1])
    ours, (worker,) = decode.scheduler.connector, decode.workers
    for name, params, table in ("good", good, [1, 2, 3, 4]), ("bad", bad, [5, 6, 7, 8]):
        request = decode.scheduler.requests[decode.add(PROMPT, params, name=name)]
        ours.on_new_request(request)
        assert ours.may_load_async(request)
        assert ours.get_num_new_matched_tokens(request, BLOCK) == (52 - BLOCK, True)
        ours.update_state_after_alloc(
            request, SimpleNamespace(get_block_ids=lambda t=table: [t]), 36
        )
    output = KVConnectorOutput(set(), set())

    def both_have_ended():
        output.finished_recving |= worker.exchange(ours.build_connector_meta(None)).finished_recving
        return len(output.finished_recving) >= 2

    run([], both_have_ended)
    assert output.finished_recving == {"good", "bad"}
    assert worker.connector.get_block_ids_with_load_errors() == {6, 7, 8}
    request.status = RequestStatus.FINISHED_ABORTED  # as under the policy "fail"
    assert ours.request_finished(request, [5, 6, 7, 8]) == (True, None)
    ours.update_connector_output(output)
    assert (output.finished_recving, output.finished_sending) == ({"good"}, {"bad"})


@pytest.mark.parametrize("value", [0, "soon", None, float("nan")])
def test_a_bad_setting_is_refused(simulate, hosts, value):
    with pytest.raises(tensord.InvalidArgumentError, match="kv_lease_duration is a number"):
        simulate(hosts[0], kv_lease_duration=value)


@pytest.mark.parametrize("is_reset", [True, False], ids=["reset", "control"])
def test_a_reset_hides_the_blocks_of_running_requests(simulate, hosts, is_reset):
    engine = simulate(hosts[0])
    engine.add(PROMPT[:20], tokens=40)
    engine.add(prompt(2, 5), tokens=40)
    engine.step()
    if is_reset:
        _prefix_cache.reset(engine.scheduler)
    run([engine])
    engine.add(PROMPT[:20], tokens=1)  # its first block is cached anew
    run([engine])
    names = [engine.add(each + [7] * 30, tokens=1) for each in (PROMPT[:20], prompt(2, 5))]
    run([engine])
    assert [engine.computed[name] for name in names] == ([34, 35] if is_reset else [2, 3])
