"""An nn.Module as `out`."""

import pickle

import pytest
import tensord
from support import PATIENCE, published


@pytest.fixture
def build(torch):
    class Counting(torch.nn.Linear):
        extra = {"calls": 0}

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), Counting(4, 4))
        model[2].weight = model[0].weight
        for _ in range(seed):
            model(torch.randn(3, 4))
        model[2].extra = {"calls": seed, "scale": torch.randn(seed), "sizes": (seed, None)}
        return model

    return build


def same_state(one, other):
    return repr(dict(one.state_dict())) == repr(dict(other.state_dict()))


@pytest.mark.parametrize("way", ["blocking", "future", "broadcast", "hosts"])
def test_a_module_is_filled_in_place_with_its_extra_state(a, b, build, way):
    theirs, ours = build(2), build(3)
    address, ref = ours[0].weight.data_ptr(), a.publish("m", theirs.state_dict())
    options = {"out": ours, "framework": "torch"}
    got = {
        "blocking": lambda: b.receive(ref, **options),
        "future": lambda: b.receive_async(ref, **options).result(PATIENCE),
        "broadcast": lambda: b.receive_broadcast(ref, hosts=[b.address], **options),
        "hosts": lambda: b.receive([a.address], "m", **options),
    }[way]()
    assert got is ours and same_state(ours, theirs) and ours[0].weight.data_ptr() == address


def test_missing_and_unexpected_are_those_of_load_state_dict(a, b, build, torch):
    state, ours, reference = build(2).state_dict(), build(3), build(3)
    del state["0.bias"], state["2._extra_state"]
    state["9.weight"] = torch.ones(1)
    ref = a.publish("m", state)
    with pytest.raises(
        tensord.InvalidArgumentError, match="'0.bias', '2._extra_state'.*'9.weight'"
    ):
        b.receive(ref, out=ours)
    assert same_state(ours, reference) and published(a)
    got = b.receive(ref, out=ours, strict=False, details=True)
    assert (got.missing, got.unexpected) == tuple(reference.load_state_dict(state, strict=False))
    assert same_state(ours, reference) and got.source == a.address and len(got) == 4


def test_a_tied_weight_is_not_missing_if_its_twin_is_there(a, b, build):
    theirs = build(2)
    for step, absent in enumerate([["0.weight"], ["2.weight"], ["0.weight", "2.weight"]]):
        state, ours = theirs.state_dict(), build(3)
        ref = a.publish("m", {k: v for k, v in state.items() if k not in absent}, step)
        got = b.receive(ref, out=ours, strict=step < 2, details=True, framework="torch")
        assert got.missing == (absent if step == 2 else [])
        assert same_state(ours, theirs) == (step < 2)


def test_keys_and_dicts_choose_a_subset(a, b, build, torch):
    theirs, ours = build(2), build(3)
    ref = a.publish("m", theirs.state_dict(), keep=True)
    b.receive(ref, out=ours, keys=["0.bias"])
    assert torch.equal(ours[0].bias, theirs[0].bias) and not torch.equal(
        ours[2].bias, theirs[2].bias
    )
    got = pickle.loads(pickle.dumps(b.receive(ref, out={"2.bias": ours[2].bias}, details=True)))
    assert torch.equal(ours[2].bias, theirs[2].bias) and "0.bias" in got.unexpected


def test_state_that_is_a_copy_goes_through_the_modules_own_loader(a, b, torch):
    class Doubling(torch.nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[f"{prefix}doubled"] = self.weight.detach() * 2

        def _load_from_state_dict(self, state, prefix, *_):
            self.weight.data.copy_(state[f"{prefix}doubled"] / 2)

    theirs, ours = Doubling(2, 2), Doubling(2, 2)
    b.receive(a.publish("m", theirs.state_dict()), out=ours)
    assert torch.equal(ours.weight, theirs.weight)
