"""Shards carry their layout. test_dtensors.py has PyTorch's."""

import itertools
import random
import time

import numpy as np
import pytest
import tensord
from support import PATIENCE, ROUNDS, eventually, numbers, published, same, same_tree, sending
from tensord import Shard

W = numbers(6, 4)


def shard_of(x, box):
    return Shard(x[(*box, ...)], x.shape, [each.start for each in box])


def rows(x, rank, ranks):
    start, stop = (len(x) * each // ranks for each in (rank, rank + 1))
    return Shard(x[start:stop], x.shape, (start, *[0] * (x.ndim - 1)))


def publish_rows(td, step, rank, run="one", x=W, **options):
    return td.publish("w", {"w": rows(x, rank, 2)}, step, rank=rank, ranks=2, run=run, **options)


def random_grid(rng, shape):
    """Boxes that cover the shape, of which some may be empty."""
    cuts = [[0, *sorted(rng.randint(0, n) for _ in range(rng.randrange(3))), n] for n in shape]
    return list(itertools.product(*([slice(*p) for p in itertools.pairwise(c)] for c in cuts)))


def test_resharding_between_random_layouts(a, b, c, monkeypatch):
    monkeypatch.setattr(tensord._plan, "WAVE_BYTES", 200)
    rng, hosts = random.Random(3), [a.address, b.address, c.address]
    for step in range(25 * ROUNDS):
        shapes = [[rng.randint(1, 9) for _ in range(rng.randrange(4))] for _ in "pq"]
        wholes = {key: np.asarray(numbers(*shape) + step) for key, shape in zip("pq", shapes)}
        grids = {key: random_grid(rng, x.shape) * rng.randint(1, 2) for key, x in wholes.items()}
        ranks = max(map(len, grids.values()))
        for rank in rng.sample(range(ranks), ranks):
            own = {k: shard_of(wholes[k], g[rank]) for k, g in grids.items() if rank < len(g)}
            rng.choice([a, b, c]).publish(
                "m", own, step, rank=rank, ranks=ranks, run="r", readers=2
            )
        rng.shuffle(hosts)
        assert same(b.receive(hosts, "m", step), wholes)
        boxes = {key: rng.choice(random_grid(rng, x.shape)) for key, x in wholes.items()}
        frames = {k: np.full(x.shape, -1.0, rng.choice(["f4", "f8"])) for k, x in wholes.items()}
        c.receive(
            hosts, "m", step, out={k: shard_of(frames[k], boxes[k]) for k in boxes}, cast=True
        )
        for key, box in boxes.items():
            assert np.array_equal(frames[key][box], wholes[key][box])
            assert (frames[key] >= 0).sum() == wholes[key][box].size
    eventually(lambda: not (a.ls() or b.ls() or c.ls()))


def test_only_the_readers_box_moves_into_views_of_a_fused_weight(a, b):
    q, k = numbers(256, 256), -numbers(128, 256)
    for rank in range(2):
        state = {"q": rows(q, rank, 2), "k": rows(k, rank, 2)}
        a.publish("m", state, rank=rank, ranks=2, run="r")
    fused = b.empty((64 + 32, 256))
    out = {"q": Shard(fused[:64], q.shape, (96, 0)), "k": Shard(fused[64:], k.shape, (48, 0))}
    with sending(a, fused.nbytes, fused.nbytes + 4096):
        got = b.receive([a.address], "m", out=out)
    assert same(fused, np.vstack([q[96:160], k[48:80]])) and got["q"] is out["q"]


def test_a_shard_by_itself_and_a_shard_of_a_plain_tensor(a, b):
    for rank in range(3):
        a.publish("w", rows(W, rank, 3), rank=rank, ranks=3, run="r", keep=True)
    assert same(b.receive([a.address], "w"), W)
    assert same(b.receive([a.address], "w", index=([5, 0], 1)), W[[5, 0], 1])
    for source in ([a.address], "w"), (a.publish("plain", W),):
        out = rows(W * 0, 1, 2)
        assert b.receive(*source, out=out) is out and same(out.tensor, W[3:])
    with pytest.raises(tensord.FailedPreconditionError, match="in shards.*list"):
        b.receive(a.address, "w", timeout=PATIENCE)


def test_pipeline_stages_bring_different_keys_and_trees(a, b, c):
    stages = [{"first": W}, {"opt": {0: W + 1}, "n": 1}, {"opt": {1: [W + 2]}, "n": 2}]
    for rank, td in enumerate([c, a, c]):
        td.publish("m", stages[rank], 4, rank=rank, ranks=3, run="r", metadata=b"%d" % rank)
    got = b.receive([a.address, c.address], "m", 4, details=True)
    assert same_tree(got.value, {"opt": {0: W + 1, 1: [W + 2]}, "n": 1, "first": W})
    assert (got.step, got.metadata, got.run, got.source) == (4, b"0", "r", c.address)


def test_a_result_is_complete_and_of_one_run_and_step(a, b, c):
    hosts = [a.address, c.address]
    for rank, td in enumerate([a, c]):
        publish_rows(td, 1, rank, keep=True)
    publish_rows(a, 2, 0, keep=True)
    publish_rows(c, 2, 1, run="restarted", keep=True)
    assert b.receive(hosts, "w", newest=True, details=True).step == 1
    with pytest.raises(tensord.NotFoundError, match="rank"):
        b.receive(hosts, "w", 2, wait=False)
    future = b.receive_async(hosts, "w", 2, details=True)
    publish_rows(a, 2, 0, run="restarted", x=-W, keep=True)
    got = future.result(PATIENCE)
    assert got.run == "restarted" and same(got.value["w"], np.vstack([-W[:3], W[3:]]))


def test_a_gap_and_a_wrong_layout_are_named(a, b):
    a.publish("w", {"w": rows(W, 0, 2)}, rank=0, ranks=1)
    with pytest.raises(tensord.Error, match=r"\"w\".*3:6"):
        b.receive([a.address], "w")
    with pytest.raises(tensord.InvalidArgumentError, match=r"'w' .*\[6,4\].*\[7,4\]"):
        b.receive([a.address], "w", out={"w": Shard(numbers(3, 4), (7, 4), (0, 0))})
    assert same(b.receive([a.address], "w", index={"w": slice(3)})["w"], W[:3])


def test_stat_ls_and_drop_cover_the_ranks(a, b, c):
    publish_rows(a, 0, 0)
    publish_rows(c, 0, 1)
    for source, found in (a.address, 1), ([c.address, a.address], 2):
        info = b.stat(source, "w")
        assert (info.contents["w"].shape, info.ranks, info.ranks_found) == (W.shape, 2, found)
    assert [(key["name"], key["tensors"]) for key in b.ls("w", peer=a.address)] == [("w/@one/0", 1)]
    assert a.drop("w") == 1 and not published(a)


@pytest.mark.parametrize(
    ("value", "options", "text"),
    [
        (rows(W, 0, 2), {}, "need `rank`, `ranks` and `run`"),
        (rows(W, 0, 2), {"rank": 0}, "both `rank` and `ranks`"),
        (rows(W, 0, 2), {"rank": 0, "ranks": 2}, "need a `run`"),
        (rows(W, 0, 2), {"rank": 2, "ranks": 2, "run": "r"}, "cannot be 2 among 2"),
        ({"w": Shard(W, (6, 4), (1, 0))}, {"rank": 0, "ranks": 1}, r"\['w'\].*does not fit"),
        ({"w": Shard(W, (24,), (0,))}, {"rank": 0, "ranks": 1}, r"\['w'\].*does not fit"),
    ],
)
def test_a_wrong_shard_is_refused(a, value, options, text):
    with pytest.raises(tensord.Error, match=text):
        a.publish("w", value, **options)
    assert not published(a)


def test_replicas_stand_in_for_a_host_that_is_down(a, b, start_daemon):
    with start_daemon() as doomed, doomed.connect() as td:
        for rank, each in enumerate([td, a]):
            each.publish("w", {"w": W}, rank=rank, ranks=2, run="r", keep=True)
            each.publish("plain", W, keep=True)
    hosts, out = [doomed.address, a.address], {"w": W * 0}
    assert same(b.receive(hosts, "w", out=out, timeout=PATIENCE), {"w": W})
    got = b.receive(hosts, "plain", details=True, timeout=PATIENCE)
    assert same(got.value, W) and got.source == a.address


def test_a_publish_that_is_dropped_at_once_warns(a):
    a.publish("w", W, 9, keep_last=1)
    with pytest.warns(RuntimeWarning, match="keep_last") as caught:
        a.publish("w", W, 3, keep_last=1)
    assert caught[0].filename == __file__ and published(a) == [("w", 9)]


def test_a_gather_that_ignores_a_source_warns(a, b, c):
    refs = [a.publish("g", {"w": W}), c.publish("g", {"w": -W})]
    with pytest.warns(RuntimeWarning, match="dim") as caught:
        assert same(b.gather(refs), {"w": W})
    assert [each.filename for each in caught] == [__file__]


def test_ranks_agree_on_a_new_run_in_a_store_that_outlived_the_old(torch, monkeypatch):
    def join(ranks, job_start=0):
        return {tensord._runs.agree_on_run(store, "run", rank, job_start) for rank in ranks}

    store, before = torch.distributed.HashStore(), time.time()
    runs = [join([0, 1, 2]), join([2, 0, 1]), join([1])]  # the last died before all had joined
    runs.append(join([0, 1, 2], time.time()))
    assert list(map(len, runs)) == [1] * 4 and len(set.union(*runs)) == 4
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert before - 86400 < tensord._runs._job_start() < before
