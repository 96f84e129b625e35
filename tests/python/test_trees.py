"""Containers and plain values travel with their tensors."""

import collections
import io
import json
import pickle
import random

import numpy as np
import pytest
import tensord
from support import ROUNDS, numbers, published, same, same_tree, sending
from tensord import _tree

PLAIN = [None, True, False, 0, -1, 1 << 200, 0.1, -0.0, 1e300, float("nan"), float("-inf"), 1 - 2j]
PLAIN += ["", "caf\u00e9\0", "\ud83d\ude00", '"tensor"']
KEYS = [0, "0", -7, "", "a", "a.0", "dict", "tensor", "\0", "\ud800", 1 << 70]


def random_tree(rng, depth=0):
    kind = rng.randrange(5 if depth < 4 else 2)
    if kind < 2:
        return rng.choice(PLAIN) if kind else numbers(rng.randrange(4), 2) + rng.random()
    items = [random_tree(rng, depth + 1) for _ in range(rng.randrange(5))]
    return [items, tuple(items), dict(zip(rng.sample(KEYS, len(items)), items))][kind - 2]


def batch():
    return {"prompts": ["hi"], "n": 3, "ids": [numbers(2), numbers(3)], "by": {0: (numbers(4), 1)}}


def test_random_trees_come_back_the_same(a, b):
    rng = random.Random(1)
    for step in range(150 * ROUNDS):
        tree = [random_tree(rng)] if step % 2 else {"k": random_tree(rng), 0: 1}
        ref = a.publish("t", tree, step, readers=2)
        assert same_tree(b.receive(ref), tree) and same_tree(b.gather([ref]), tree)
    for step, value in enumerate(PLAIN[1:]):
        assert same_tree(b.receive(a.publish("alone", value, step)), value)


def test_what_needed_no_tree_keeps_its_result(a, b):
    flat = collections.OrderedDict(text=b"ab", scalar=np.float64(2), word=np.str_("w"))
    for value in flat, {**flat, "n": 1}:
        got = b.receive(a.publish("g", value, len(value)))
        assert type(got) is dict and same(got["text"], np.frombuffer(b"ab", "u1"))
        assert same(got["scalar"], np.array(2.0)) and got["word"].item() == b"w"
    point = collections.namedtuple("Point", "x y")(1, numbers(2))
    assert same_tree(b.receive(a.publish("p", point)), tuple(point))


def test_tensors_are_named_by_their_paths(a, b):
    ref = a.publish("t", batch(), keep=True)
    assert list(b.stat(ref).contents) == ["ids.0", "ids.1", "by.0.0"]
    assert same_tree(b.receive(ref, keys=["n", "by"]), {"n": 3, "by": batch()["by"]})
    assert same_tree(b.receive(ref, keys=["ids.1"]), {"ids.1": numbers(3)})
    got = b.receive(ref, keys=["ids"], index={"ids.1": slice(1, 3)})
    assert same_tree(got, {"ids": [numbers(2), numbers(3)[1:]]})


def test_a_tree_as_out_is_filled_and_gets_the_plain_values(a, b):
    ref = a.publish("t", {**batch(), "large": numbers(1 << 16)}, keep=True)
    out = {"prompts": [], "n": 0, "ids": [np.zeros(2, "f4"), None], "by": {}}
    with sending(a, 0, 4096):
        got = b.receive(ref, out=out, details=True)
    assert same_tree(got.value, batch()) and got.value["ids"][0] is out["ids"][0]
    assert (got.missing, got.unexpected) == ([], ["large"])
    got = b.receive(
        ref, out={"by": {0: [numbers(4), 0], 1: numbers(1)}}, strict=False, details=True
    )
    assert same_tree(got.value, {"by": batch()["by"]}) and got.missing == ["by.1"]


def test_a_gather_joins_the_chosen_tensors_of_trees(a, b, c):
    refs = [td.publish("t", {**batch(), "scalar": np.array(1)}, keep=True) for td in (a, c)]
    expected = {"n": 3, "ids": [np.tile(each, 2) for each in batch()["ids"]]}
    for options in {"keys": ["n", "ids"]}, {"out": {"n": 0, "ids": []}}:
        assert same_tree(b.gather(refs, dim=0, **options), expected)
    assert b.gather(refs, dim=0, out={"absent": numbers(1)}, strict=False) == {}


@pytest.mark.parametrize(
    ("out", "text"),
    [
        ({"ids": [numbers(2)]}, r"out\['ids'\] is a sequence of 1, but a sequence of 2 was"),
        ({"n": numbers(1)}, r"out\['n'\] is a tensor, but a plain value was"),
        ({"ids": [numbers(2), [0.0]]}, r"out\['ids'\]\[1\] is a plain value, but a tensor was"),
        ({"ids": [numbers(2), numbers(4)]}, r"'ids.1' comes as float32\[3\]"),
        ({"ids": [numbers(2), b"x"]}, r"out\['ids'\]\[1\]: .*read-only"),
    ],
)
def test_an_out_of_another_structure_is_named_and_loses_nothing(a, b, out, text):
    ref = a.publish("t", batch())
    with pytest.raises(tensord.InvalidArgumentError, match=text):
        b.receive(ref, out=out)
    assert same_tree(b.receive(ref), batch())


def nested(depth):
    tree = 1
    for _ in range(depth):
        tree = [tree]
    return tree


@pytest.mark.parametrize(
    ("leaf", "error", "text"),
    [
        (io.BytesIO(), TypeError, "BytesIO is no tensor"),
        ({(1, 2): 3}, TypeError, "keys are strings or integers"),
        (np.array([None]), TypeError, "NoneType"),
        (np.zeros(1, "M8[s]"), tensord.InvalidArgumentError, "datetime64"),
        (1 << 4096, tensord.InvalidArgumentError, "4096 bits"),
        (nested(62), tensord.InvalidArgumentError, "64 containers deep"),
    ],
    ids=range(6),
)
def test_an_error_names_the_path_of_the_bad_leaf(a, leaf, error, text):
    with pytest.raises(error, match=r"value\['opt'\]\[7\]\[1\].*" + text):
        a.publish("t", {"w": numbers(2), "opt": {7: [0, leaf]}})
    assert not published(a)


def test_limits(a, b, monkeypatch):
    assert b.receive(a.publish("deep", nested(64))) == nested(64)
    cycle, doubling = [], [0]
    cycle.append(cycle)
    for _ in range(60):
        doubling = [doubling, doubling]
    monkeypatch.setattr(_tree, "VALUES_MAX", 1000)
    monkeypatch.setattr(_tree, "BYTES_MAX", 9000)
    for value, text in (cycle, "contain itself"), (doubling, "1000 values"), ("x" * 9000, "bytes"):
        with pytest.raises(tensord.InvalidArgumentError, match=text):
            a.publish("t", value)
    for encoded in nested(65), [[0] * 600] * 2, "x" * 9000:
        with pytest.raises(tensord.DataLossError):
            _tree.decode(json.dumps(encoded).encode())


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    "tree",
    [
        pickle.dumps(Explosive()),
        b"[" * 100000,
        b'{"tensor":"y"}',
        b'[{"tensor":"x"},{"tensor":"x"}]',
    ],
    ids=["pickle", "deep", "absent", "twice"],
)
def test_a_forged_tree_is_refused_and_stays_published(a, b, tree, monkeypatch):
    monkeypatch.setattr(_tree, "flatten", lambda *_: ({"x": ((), numbers(2))}, tree))
    ref = a.publish("t", [0])
    for options in {}, {"keys": ["x"]}:
        with pytest.raises(tensord.DataLossError, match="tree"):
            b.receive(ref, **options)
    assert published(a) == [("t", 0)]


TOKENS = [b'{"dict":[', b'{"tuple":[', b'{"tensor":', b'{"complex":[', b"]}", b"[", b"]", b","]
TOKENS += [
    b"{}",
    b"null",
    b"true",
    b"1.5",
    b"9" * 5000,
    b'"0"',
    b"0",
    b"\xff",
    b'"\\ud800"',
    b"NaN",
]


def mutated(rng, encoded, other):
    """Mostly at the bounds of values, so that much of it is still JSON."""
    for _ in range(rng.randint(1, 2)):
        bounds = [i + 1 for i, byte in enumerate(encoded) if byte in b"[:,"] or [0]
        start = rng.choice(bounds) if rng.random() < 0.9 else rng.randint(0, len(encoded))
        stops = [i for i in range(start, len(encoded)) if encoded[i] in b"],}"] or [start]
        stop = rng.choice([start, stops[0], stops[0], rng.choice(stops)])
        piece = rng.choice([rng.choice(TOKENS), other, encoded[start:stop] + b"," + other, b""])
        encoded = encoded[:start] + piece + encoded[stop:]
    return encoded


def test_the_decoder_on_random_mutations_gives_a_tree_or_an_error():
    def flatten(tree):
        return _tree.flatten(tree, lambda leaf: isinstance(leaf, np.ndarray))

    rng, outcomes = random.Random(2), collections.Counter()
    seeds = [flatten(random_tree(rng)) for _ in range(200)]
    for _ in range(5000 * ROUNDS):
        (names, encoded), (_, other) = rng.sample(seeds, 2)
        trees = [mutated(rng, encoded, other), *[encoded] * rng.randrange(2)]
        try:
            tree = _tree.of_group(trees, names)
        except (tensord.DataLossError, tensord.InvalidArgumentError) as error:
            outcomes[type(error)] += 1
            continue
        outcomes["tree"] += 1
        value = _tree.fill(tree, dict.fromkeys(names, numbers(1)))
        assert len(flatten(value)[0]) == len(names)  # only our types, and each tensor once
    assert len(outcomes) == 3 and outcomes["tree"] > 250


def test_an_optimiser_continues_from_its_received_state(a, b, torch):
    def step(model, optimiser):
        optimiser.zero_grad()
        model(torch.ones(3)).square().sum().backward()
        optimiser.step()

    models = [torch.nn.Linear(3, 2) for _ in "ab"]
    optimisers = [torch.optim.Adam(each.parameters(), lr) for each, lr in zip(models, (0.1, 9))]
    step(models[0], optimisers[0])
    ref = a.publish("ck", {"model": models[0].state_dict(), "opt": optimisers[0].state_dict()})
    got = b.receive(ref, out={"model": models[1], "opt": None}, framework="torch")
    optimisers[1].load_state_dict(got["opt"])
    for pair in zip(models, optimisers):
        step(*pair)
    assert got["model"] is models[1] and torch.equal(models[0].weight, models[1].weight)
