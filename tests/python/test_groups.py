"""Groups, slices, shards and paged caches."""

import random

import numpy as np
import pytest
import tensord
from support import PATIENCE, await_parked, eventually, numbers, same, sending


def state():
    return {
        "w": numbers(8, 64),
        "t": numbers(6, 4, dtype="i8").T,
        "scalar": np.array(3, "i2"),
        "empty": numbers(0, 3),
        "caf\u00e9": numbers(5, dtype="?"),
    }


def test_a_group_arrives_whole_by_keys_or_in_place(a, b):
    ref = a.publish("g", state(), readers=3, metadata=b"m", group_metadata={"k": "g" * 9000})
    assert b.stat(ref).contents["t"] == ("int64", (4, 6), 192)
    whole = b.receive(ref, details=True)
    assert same(whole.value, state()) and whole[2:] == (b"m", {"k": "g" * 9000})
    assert same(b.receive(ref, keys=["empty", "t"]), {key: state()[key] for key in ("empty", "t")})
    out = {key: np.zeros_like(value) for key, value in state().items()}
    got = b.receive(a.address, "g", out=out)
    assert same(out, state()) and all(got[key] is out[key] for key in out)
    eventually(lambda: not a.ls())
    assert b.receive(a.publish("nothing", {})) == {}


def test_a_group_is_published_whole_or_not_at_all(a):
    with pytest.raises(TypeError):
        a.publish("g", {"good": numbers(3), "bad": object()})
    with pytest.raises(TypeError, match="keys are strings or integers"):
        a.publish("g", {1.5: numbers(3)})
    assert a.ls() == []


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"keys": ["w", "x"]}, tensord.NotFoundError, "no key 'x'"),
        ({"keys": "w"}, tensord.InvalidArgumentError, "list of keys"),
        ({"index": {"W": slice(1)}}, tensord.NotFoundError, "no key 'W'"),
        ({"out": {"w": numbers(64, 8)}}, tensord.InvalidArgumentError, r"'w' .*\[8,64\].*\[64,8\]"),
        ({"index": {"w": slice(9)}}, tensord.OutOfRangeError, "dimension 0 of 'w'"),
        ({"index": {"w": slice(0, 8, 2)}}, tensord.InvalidArgumentError, "without a step"),
        ({"index": {"w": [0, 8]}}, tensord.OutOfRangeError, "8 is outside dimension 0 of 'w'"),
        ({"index": {"w": ([0], [1])}}, tensord.InvalidArgumentError, "more than one list"),
        ({"index": {"w": [True]}}, tensord.InvalidArgumentError, "not True"),
        ({"index": slice(1)}, tensord.InvalidArgumentError, "this is a group"),
    ],
)
def test_a_wrong_request_says_why_and_loses_nothing(a, b, options, error, text):
    ref = a.publish("g", state())
    with pytest.raises(error, match=text):
        b.receive(ref, **options)
    assert same(b.receive(ref), state())


@pytest.mark.parametrize("transposed", [False, True])
def test_tied_weights_move_once(a, b, transposed):
    weight = numbers(512, 512).T if transposed else numbers(512, 512)
    tied = {"embed": weight, "head": weight[...]}
    ref = a.publish("g", tied, keep=True)
    shared = np.zeros((512, 512), "f4")
    apart = {key: np.zeros_like(weight) for key in tied}
    for options in {}, {"keys": list(tied)}, {"out": dict.fromkeys(tied, shared)}, {"out": apart}:
        with sending(a, weight.nbytes, weight.nbytes + 4096):
            got = b.receive(ref, **options)
        assert same(got, tied)
        assert np.shares_memory(got["embed"], got["head"]) == (options.get("out") is not apart)


def test_a_shared_model_is_lent_while_it_trains(a, b, torch):
    def build():
        nn = torch.nn
        model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))
        model[2].weight = model[0].weight
        return model

    model, replica, x = build(), build(), torch.randn(4, 64)
    optimiser, before = torch.optim.SGD(model.parameters(), lr=0.1), model(x)
    a.share(model)
    assert torch.equal(model(x), before)
    used = a.memory().used_bytes
    for step in range(2):
        model(x).square().sum().backward()
        optimiser.step()
        loan = a.publish("weights", model.state_dict(), step, lend=True)
        assert a.memory().used_bytes - used < 64 * 64 * 4
        b.receive(loan, out=replica.state_dict())
        assert loan.released.result(PATIENCE) == "read"
        assert all(map(torch.equal, replica.state_dict().values(), model.state_dict().values()))


def random_index(rng, shape):
    return tuple(slice(*sorted(rng.randint(0, size) for _ in "ab")) for size in shape)


def test_any_slice_of_any_sharding(a, b, c):
    rng = random.Random(5)
    for step in range(60):
        x = numbers(*(rng.randint(1, 20) for _ in range(rng.randint(1, 4))))
        dim, index = rng.randrange(-x.ndim, x.ndim), random_index(rng, x.shape)
        cuts = sorted(rng.randint(0, x.shape[dim]) for _ in range(rng.randint(0, 2)))
        grouped = step % 2
        refs = [
            td.publish("x", {"k": shard} if grouped else shard, step)
            for td, shard in zip((a, b, c), np.split(x, cuts, dim))
        ]
        got = b.gather(refs, dim=dim, index={"k": index} if grouped else index)
        assert same(got["k"] if grouped else got, x[index])
    eventually(lambda: not (a.ls() or b.ls() or c.ls()))


@pytest.mark.parametrize(
    "index",
    [2, -1, (1, 2, 3), np.s_[..., 0], [4, 0, 1, 4], np.s_[1:4, [5, -6]], np.s_[3, [1, 0]], []]
    + [np.int64(1), np.array([2, 1]), range(0, 5, 2)],
    ids=repr,
)
def test_an_index_of_integers_and_lists(a, b, c, index, monkeypatch):
    monkeypatch.setattr(tensord._plan, "WAVE_BYTES", 100)
    x = numbers(5, 6, 7)
    refs = [a.publish("x", x[:, :2], keep=True), c.publish("x", x[:, 2:], keep=True)]
    expected = np.asarray(x[index])
    for out in None, np.zeros_like(expected), np.zeros(expected.shape[::-1], "f4").T:
        assert same(b.gather(refs, dim=1, index=index, out=out), expected)


def test_only_the_chosen_experts_cross(a, b):
    x = numbers(16, 64, 64)
    ref = a.publish("x", x)
    with sending(a, x.nbytes // 8, x.nbytes // 8):
        assert same(b.receive(ref, index=[11, 2]), x[[11, 2]])


def test_only_the_slice_crosses(a, b):
    x = numbers(512, 512)
    ref = a.publish("x", x)
    with sending(a, x.nbytes // 8, x.nbytes // 8):
        assert same(b.receive(ref, index=np.s_[..., -64:]), x[:, -64:])


def test_keys_without_a_dim_come_from_the_first_source_that_has_them(a, b, c):
    a.publish("g", {"split": numbers(2, 2), "copied": numbers(3)})
    c.publish("h", {"split": numbers(2, 3), "copied": numbers(3), "own": numbers(1)})
    got = b.gather([a.address, (c.address, "h")], "g", dim={"split": 1})
    split = np.hstack([numbers(2, 2), numbers(2, 3)])
    assert same(got, {"split": split, "copied": numbers(3), "own": numbers(1)})


def test_a_failed_gather_consumes_no_shard(a, b, c):
    refs = [a.publish("x", numbers(2, 2)), c.publish("x", numbers(2, 3))]
    with pytest.raises(tensord.InvalidArgumentError, match="do not join"):
        b.gather(refs, dim=0)
    c.fail("y", ValueError("no"))
    with pytest.raises(tensord.InvalidArgumentError, match="ValueError: no"):
        b.gather([refs[0], (c.address, "y")], dim=0)
    assert b.gather(refs, dim=1).shape == (2, 5)


@pytest.mark.parametrize("newest", [False, True])
def test_a_shard_that_goes_between_opening_and_reading(a, b, c, monkeypatch, newest):
    plan = tensord._wanted.Wanted.plan

    def overtake(*arguments):
        monkeypatch.undo()
        c.drop("x")
        for td in (a, c) * newest:
            td.publish("x", numbers(2), 1)
        return plan(*arguments)

    for td in a, c:
        td.publish("x", numbers(1))
    monkeypatch.setattr(tensord._wanted.Wanted, "plan", overtake)
    future = b.gather_async([a.address, c.address], "x", dim=0, newest=newest)
    if newest:
        assert future.result().tolist() == [0, 1, 0, 1]
    else:
        assert isinstance(future.exception(), tensord.NotFoundError)
    assert same(b.receive(a.address, "x"), numbers(1))


def test_the_newest_gather_never_mixes_steps(a, b, c):
    for td, steps in (a, [1, 2]), (c, [1]):
        for step in steps:
            td.publish("x", np.full(2, step), step, keep=True, keep_last=1)
    future = b.gather_async([a.address, c.address], "x", newest=True, dim=0, details=True)
    await_parked(c)
    for td in a, c:
        td.publish("x", np.full(2, 3), 3, keep=True, keep_last=1)
    got = future.result(PATIENCE)
    assert (got.step, got.value.tolist()) == (3, [3] * 4)


@pytest.mark.parametrize("shared", [False, True])
def test_blocks_scatter_to_other_numbers(a, b, shared):
    def pool(td):
        cache = td.empty((3, 10, 4, 8)) if shared else np.empty((3, 10, 8, 4), "f4").swapaxes(2, 3)
        cache[...] = -1
        return cache

    theirs, ours = pool(a), pool(b)
    theirs[...] = numbers(3, 10, 4, 8)
    ref = a.publish("kv", tensord.Blocks(theirs, [7, 0, 3]), lend=shared, keep=True)
    assert same(b.receive(ref), theirs[:, [7, 0, 3]])
    expected = ours.copy()
    expected[:, [1, 9, 2]] = theirs[:, [7, 0, 3]]
    b.receive(ref, out=tensord.Blocks(ours, np.array([1, 9, 2])))
    assert same(ours, expected)
    expected[:, [4, 5]] = theirs[:, [0, 3]]
    b.receive(ref, out=tensord.Blocks(ours, [4, 5]), index=np.s_[:, 1:])
    assert same(ours, expected)
    assert b.receive(a.publish("none", tensord.Blocks(theirs, []))).shape == (3, 0, 4, 8)


@pytest.mark.parametrize(
    "order", [(0, 1, 3, 2, 4), (1, 0, 2, 3, 4), (3, 1, 2, 0, 4), (0, 1, 2, 4, 3)]
)
def test_permuted_blocks_are_lent_and_filled(a, b, order):
    def caches(td):
        """Blocks, keys or values, tokens, heads, and a head's width; stored in another order."""
        stored = [td.empty([(6, 2, 4, 3, 16)[dim] for dim in order]) for _ in "ab"]
        return [each.transpose(np.argsort(order)) for each in stored]

    theirs, ours, x = caches(a), caches(b), numbers(2, 6, 2, 4, 3, 16)
    for layer in range(2):
        theirs[layer][...], ours[layer][...] = x[layer], -1
    loan = a.publish("kv", tensord.Blocks(theirs, [5, 0, 3]), lend=True, readers=2)
    assert same(b.receive(loan), x[:, [5, 0, 3]])
    b.receive(loan, out=tensord.Blocks(ours, [1, 4, 2]))
    assert same(np.stack(ours)[:, [1, 4, 2]], x[:, [5, 0, 3]])
    assert (np.stack(ours)[:, [0, 3, 5]] == -1).all()


def test_wrong_blocks_are_refused(a):
    cache = numbers(4, 2)
    for chosen in [4], [-1]:
        with pytest.raises(tensord.OutOfRangeError, match="4 blocks"):
            tensord.Blocks([cache], chosen)
    with pytest.raises(tensord.InvalidArgumentError, match="one dtype and block shape"):
        tensord.Blocks([cache, numbers(4, 3)], [0])
    with pytest.raises(tensord.InvalidArgumentError, match="twice"):
        a.receive("local", "kv", out=tensord.Blocks([cache], [1, 1]))
