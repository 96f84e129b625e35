"""Sending only what has changed."""

import numpy as np
import pytest
import tensord
from support import PATIENCE, ROUNDS, eventually, same, sending

KEPT = {"keep": True, "keep_last": 3, "delta": True}


class Weights(dict):
    """Random tensors, of which each step changes one number in a hundred a little."""

    def __init__(self, shapes, dtype="u2", seed=0):
        self.random = np.random.default_rng(seed)
        for name, shape in shapes.items():
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            self[name] = np.frombuffer(self.random.bytes(size), dtype).reshape(shape).copy()

    @property
    def nbytes(self):
        return sum(tensor.nbytes for tensor in self.values())

    def zeros(self):
        return {name: np.zeros_like(tensor) for name, tensor in self.items()}

    def train(self, share=0.01, names=None):
        for name in names or self:
            flat = self[name].reshape(-1)
            chosen = self.random.random(flat.size) < share
            flat[chosen] += self.random.choice([-1, 1], chosen.sum()).astype(flat.dtype)
        return self


@pytest.fixture
def weights():
    return Weights({"w": (512, 1024), "norm": (1024,), "experts": (4, 64, 256), "none": (0, 3)})


def following(a, b, weights, out=None, **options):
    """A subscription that has read step 0."""
    out = weights.zeros() if out is None else out
    steps = b.subscribe(a.address, "m", out=out, timeout=PATIENCE, **options)
    a.publish("m", dict(weights), 0, **KEPT)
    assert next(steps).saved_bytes == 0
    return steps, out


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8"])
def test_a_subscriber_gets_only_the_changes_and_ends_with_the_same_bits(a, b, dtype):
    weights = Weights({"w": (300, 1000), "long": (700_001,), "tiny": (3,), "one": ()}, dtype)
    steps, out = following(a, b, weights)
    counted = b.status()["counters"]["delta_saved_bytes"]
    for step in 1, 2:
        a.publish("m", dict(weights.train()), step, **KEPT)
        with sending(a, 1, weights.nbytes / 25):
            got = next(steps)
        assert same(out, weights) and got.saved_bytes == weights.nbytes - got.moved_bytes
        counted += got.saved_bytes
    assert b.status()["counters"]["delta_saved_bytes"] == counted


def test_one_tensor_has_deltas_too_and_other_readers_get_just_the_tensor(a, b, weights):
    x, out = weights["w"], np.zeros_like(weights["w"])
    steps = b.subscribe(a.address, "x", out=out, timeout=PATIENCE)
    for step in 0, 1:
        weights.train()
        a.publish("x", x, step, checksum=True, **KEPT)
        got = next(steps)
    assert same(out, x) and got.moved_bytes < x.nbytes / 50
    with sending(a, x.nbytes, x.nbytes):
        assert same(b.receive(a.address, "x", 1), x)
    assert same(a.receive("local", "x", 1, mapped=True), x)


def test_a_tensor_that_did_not_change_sends_only_its_digests(a, b, weights):
    steps, out = following(a, b, weights)
    a.publish("m", dict(weights), 1, **KEPT)
    assert next(steps).moved_bytes < weights.nbytes / 500 and same(out, weights)


def test_only_a_tensor_that_was_rewritten_moves_whole(a, b, weights):
    steps, out = following(a, b, weights)
    a.publish("m", dict(weights.train().train(1, ["experts"])), 1, **KEPT)
    whole = weights["experts"].nbytes
    assert whole < next(steps).moved_bytes < whole + weights.nbytes / 40 and same(out, weights)
    a.publish("m", dict(weights.train(1)), 2, **KEPT)
    assert next(steps).moved_bytes == weights.nbytes and same(out, weights)


@pytest.mark.parametrize(("missed", "saves"), [(1, True), (2, True), (3, False)])
def test_a_slow_reader_catches_up_through_the_steps_that_are_kept(a, b, weights, missed, saves):
    steps, out = following(a, b, weights)
    for step in range(1, missed + 2):
        a.publish("m", dict(weights.train()), step, group_metadata={"n": "x" * 70 * step}, **KEPT)
    got = next(steps)
    assert got.step == step and same(out, weights)
    assert (got.saved_bytes > 0.9 * weights.nbytes) if saves else got.saved_bytes == 0


def test_what_the_reader_has_changed_is_read_again(a, b, weights):
    steps, out = following(a, b, weights)
    out["w"][100, 7] += 1
    a.publish("m", dict(weights.train()), 1, **KEPT)
    assert weights.nbytes / 80 < next(steps).moved_bytes < weights.nbytes / 20 and same(
        out, weights
    )
    for tensor in out.values():
        tensor[...] = 0
    a.publish("m", dict(weights.train()), 2, **KEPT)
    assert next(steps).saved_bytes == 0 and same(out, weights)


def test_a_restarted_trainer_that_repeats_step_numbers_gives_its_own_weights(
    daemons, a, b, weights
):
    steps, out = following(a, b, weights)
    a.drop("m", 0)
    other = Weights({name: tensor.shape for name, tensor in weights.items()}, seed=1)
    with daemons[0].connect() as restarted:
        for step in 0, 1:
            restarted.publish("m", dict(other.train()), step, **KEPT)
    assert next(steps).step == 1 and same(out, other)


def test_a_changed_shape_and_a_reader_on_the_same_host_get_the_whole(a, b, weights):
    here, out = following(a, a, weights)
    there = b.subscribe(a.address, "m", out={"w": np.zeros_like(out["w"])}, timeout=PATIENCE)
    next(there)
    a.publish("m", dict(weights.train()), 1, **KEPT)
    assert next(here).saved_bytes == 0 and same(out, weights)
    a.publish("m", {"first": np.ones(9), "w": weights["w"]}, 2, **KEPT)
    got = next(there)
    assert got.saved_bytes == 0 and same(got.value["w"], weights["w"])


def test_the_base_goes_with_its_publication(a, weights):
    for step in range(4):
        a.publish("m", dict(weights.train()), step, **KEPT)
    a.clear("m")
    eventually(lambda: a.memory().used_bytes == 0)


def test_a_delta_cannot_be_lent(a):
    with pytest.raises(tensord.InvalidArgumentError, match="cannot be lent"):
        a.publish("x", a.empty(4, "float32"), lend=True, delta=True)


def test_casts_and_tied_weights_have_deltas(a, b, torch):
    def model():
        layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(2)))
        layers[1].weight = layers[0].weight
        return layers

    master, copy = model(), model().bfloat16()
    steps = b.subscribe(a.address, "m", out=copy, timeout=PATIENCE)
    for step in 0, 1:
        master[0].weight.data += 1e-6 * torch.randn(512, 512)
        a.publish("m", master.state_dict(), step, dtype=torch.bfloat16, **KEPT)
        got = next(steps)
    assert torch.equal(copy[0].weight, master[0].weight.bfloat16())
    assert got.moved_bytes < got.saved_bytes / 10


def publish_rows(clients, whole, step):
    rows = -(-len(whole) // len(clients))
    for rank, td in enumerate(clients):
        offset = [rank * rows] + [0] * (whole.ndim - 1)
        piece = tensord.Shard(whole[rank * rows :][:rows], whole.shape, offset)
        td.publish("m", {"w": piece}, step, rank=rank, ranks=len(clients), run="r", **KEPT)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_tensor_parallel_rank_takes_only_its_own_changes(a, b, c, dim):
    weights = Weights({"w": (1024, 2048)})
    box = (slice(None),) * dim + (slice(256 << dim, 512 << dim),)
    fused = np.zeros((weights["w"][box].shape[0], 3000), "u2")
    own = fused[:, 100 : 100 + weights["w"][box].shape[1]]
    out = {
        "w": tensord.Shard(own, (1024, 2048), [each.start or 0 for each in box] + [0] * (1 - dim))
    }
    steps = b.subscribe([a.address, c.address], "m", out=out, timeout=PATIENCE)
    for step in 0, 1:
        publish_rows([a, c], weights.train()["w"], step)
        got = next(steps)
    assert same(own, weights["w"][box]) and got.moved_bytes < own.nbytes / 50
    assert np.count_nonzero(fused) == np.count_nonzero(own)


@pytest.mark.parametrize("seed", range(20 * ROUNDS))
def test_random_slices_of_random_shards_end_exact(a, b, c, seed):
    random = np.random.default_rng(seed)
    shape = [(100_000,), (256, 640), (8, 48, 384), (64, 40, 3, 3)][seed % 4]
    weights = Weights({"w": shape}, random.choice(["u1", "u2", "u4"]), seed)
    cuts = [sorted(random.choice(9, 2, replace=False) * size // 8) for size in shape]
    box = tuple(
        slice(*cut) if cut[0] < cut[1] and random.random() < 0.6 else slice(None) for cut in cuts
    )
    out = {"w": np.zeros_like(weights["w"][box])}
    steps = b.subscribe([a.address, c.address], "m", out=out, index={"w": box}, timeout=PATIENCE)
    for step in range(6):
        publish_rows(
            [a, c, a][: 1 + seed % 3], weights.train(random.choice([0, 0.01, 0.2]))["w"], step
        )
        if random.random() < 0.2:
            out["w"].flat[random.integers(out["w"].size)] += 1
        if random.random() < 0.7:
            assert next(steps).step == step and same(out["w"], weights["w"][box])
