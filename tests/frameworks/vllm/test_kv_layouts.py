"""Blocks arrive right for every layout of the cache, and every way to split it over ranks."""

import pytest
import tensord
import torch
from layouts import LAYOUTS, MLA_LAYOUTS
from simulated import run
from tensord.vllm import _cache
from tensord.vllm._pages import Pages
from tiny_llama import prompt
from vllm.platforms import current_platform


def hand_over(prefill, decode):
    """Returns how many tokens decode computed. Its blocks have other numbers than prefill's."""
    decode.add(prompt(9, 20))
    name = decode.add(prompt(1, 53), prefill.prefill(prompt(1, 53)), tokens=1)
    run([prefill, decode])
    return decode.computed[name]


@pytest.mark.parametrize("sizes", [(1, 1), (1, 4), (4, 2)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(simulate, hosts, layout, sizes):
    prefill = simulate(*[hosts[0]] * sizes[0], layout=layout)
    decode = simulate(*[hosts[1]] * sizes[1], layout=layout, blocks=24)
    assert hand_over(prefill, decode) == 1


@pytest.mark.parametrize(
    ("heads", "prefill_size", "decode_size"),
    [(2, 4, 1), (2, 1, 4), (2, 4, 8), (1, 2, 4), (6, 2, 3), (16, 1, 2), (16, 2, 1)],
)
@pytest.mark.parametrize("layout", ["kv-first", "LBHNC"])
def test_heads_that_ranks_share_or_split_unevenly(
    simulate, hosts, layout, heads, prefill_size, decode_size
):
    prefill = simulate(*[hosts[0]] * prefill_size, layout=layout, heads=heads)
    decode = simulate(*[hosts[1]] * decode_size, layout=layout, heads=heads)
    assert hand_over(prefill, decode) == 1


@pytest.mark.parametrize("layout", MLA_LAYOUTS)
def test_mla(simulate, hosts, layout):
    prefill = simulate(hosts[0], hosts[0], layout=layout, heads=1)
    assert hand_over(prefill, simulate(*[hosts[1]] * 4, layout=layout, heads=1)) == 1


@pytest.mark.parametrize("stages", [(2, 1), (1, 2), (4, 2)], ids=str)
def test_pipeline_stages_on_two_hosts(simulate, hosts, stages):
    prefill = simulate(hosts[0], hosts[0], hosts[2], hosts[2], pp=stages[0])
    assert hand_over(prefill, simulate(hosts[1], hosts[1], pp=stages[1])) == 1


def test_only_the_order_within_a_block_must_match(simulate, hosts):
    assert hand_over(simulate(hosts[0], layout="LBHNC"), simulate(hosts[1], layout="BHLNC")) == 1


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        ({"name": "other"}, "its model is 'other', and this engine's is 'tiny'"),
        ({"layout": "kv-first-HND"}, "its cache layout is 'PLAIN 2 x 1 x (4 heads, 16, 16)"),
        ({"layout": "packed"}, "and this engine's is 'PLAIN 2 x 1 x (16, 4 heads, 16)"),
        ({"heads": 2}, "its cache layout is 'PLAIN 2 x 1 x (16, 2 heads, 16)"),
    ],
)
def test_another_model_or_layout_is_refused_by_name(simulate, hosts, log, theirs, cause):
    assert hand_over(simulate(hosts[0], **theirs), simulate(hosts[1])) == 53
    assert cause in log.text


def test_as_many_heads_as_tokens_are_not_mistaken_for_them(simulate, hosts, log):
    prefill = simulate(hosts[0], layout="cpu", heads=16)
    assert hand_over(prefill, simulate(hosts[1], hosts[1], layout="cpu", heads=16)) == 53
    assert "its cache layout is" in log.text


@pytest.mark.parametrize(("decode_size", "computed"), [(2, 1), (4, 53)])
def test_blocks_of_unknown_order_need_equal_sizes(
    simulate, hosts, log, monkeypatch, decode_size, computed
):
    monkeypatch.setattr(_cache, "_PLAIN_CACHE_TYPES", set())
    assert hand_over(simulate(*[hosts[0]] * 2), simulate(*[hosts[1]] * decode_size)) == computed
    assert ("at tensor-parallel size 2" in log.text) == (computed > 1)


def test_on_rocm_prefill_publishes_a_copy(simulate, hosts, monkeypatch):
    monkeypatch.setattr(current_platform, "is_rocm", lambda: True)
    prefill, decode = simulate(hosts[0], hosts[0]), simulate(hosts[1], hosts[1])
    params = prefill.prefill(prompt(1, 53))
    run([prefill])
    for worker in prefill.workers:
        worker.layers[0].cache.zero_()
    name = decode.add(prompt(1, 53), params, tokens=1)
    run([decode])
    assert decode.computed[name] == 1


@pytest.mark.parametrize("cache", [[torch.zeros(4, 4)], torch.zeros(4, 4)], ids=["mamba", "flat"])
def test_an_unknown_cache_is_refused(cache):
    with pytest.raises(tensord.UnimplementedError, match="the cache of mixer has no known layout"):
        Pages.of("mixer", cache, 2, None)


def test_control_one_wrong_number_is_noticed(simulate, hosts):
    prefill, decode = simulate(hosts[0], hosts[0]), simulate(hosts[1])
    params = prefill.prefill(prompt(1, 53))
    _, values = prefill.workers[1].layers[3].keys_and_values()
    values[params["remote_block_ids"][2], 5, 1, 9] += 1  # which also shows that it is no copy
    decode.add(prompt(1, 53), params)
    with pytest.raises(AssertionError, match="wrong blocks"):
        run([prefill, decode])
