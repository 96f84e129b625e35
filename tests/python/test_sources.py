"""What is published is all that the caller gave, or the publish is refused."""

import numpy as np
import pytest
import tensord
from support import PATIENCE, free_storage, numbers, published, same


def refused(td, value, text):
    for content in value, {"good": numbers(2), "bad": value}:
        with pytest.raises(tensord.InvalidArgumentError, match=text):
            td.publish("x", content)
    with pytest.raises(tensord.InvalidArgumentError, match=text):
        td.publish_stream("s", {"bad": value}, timeout=PATIENCE)
    assert published(td, "x") == []


def test_freed_storage(a, torch):
    a.publish("first", torch.zeros(1))  # later tensors of its type take the quick way
    for layout in np.s_[:], np.s_[16:], np.s_[::2], np.s_[5]:
        flat = torch.zeros(1024)
        view = flat[layout]
        free_storage(flat)
        refused(a, view, "freed")
    cache = torch.zeros(4, 8)
    blocks = tensord.Blocks([cache], [1])
    free_storage(cache)
    refused(a, blocks, "freed")


def test_a_mask_is_never_dropped(a):
    refused(a, np.ma.masked_array([5.0, -1.0], mask=[False, True]), "mask")
    assert same(a.receive(a.publish("x", np.ma.masked_array(numbers(3)))), numbers(3))


def test_subclasses_that_hold_more_than_their_data(a, torch):
    class WithUnit(np.ndarray):
        pass

    class Scaled(torch.Tensor):
        pass

    length, weight = numbers(3).view(WithUnit), torch.arange(3.0).as_subclass(Scaled)
    for step, value in enumerate([length, weight]):
        assert same(a.receive(a.publish("bare", value, step)), numbers(3))
    length.unit, weight.scale = "km", torch.tensor(0.5)
    refused(a, length, "unit")
    refused(a, weight, "scale")
    refused(a, torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8), "dense")


@pytest.mark.parametrize("truth", [2, 3, -1, 1 << 70, 0.5, np.bool_(True)], ids=repr)
def test_a_flag_is_true_whatever_the_number(a, b, truth):
    x = a.empty(9)
    x[...] = numbers(9)
    loan = a.publish("x", x, 4, keep=truth, checksum=truth, lend=truth, more=truth)
    flags = dict.fromkeys(["newest", "checksum", "fail_fast", "wait", "wait_for_peer"], truth)
    assert same(b.receive(a.address, "x", **flags), x)
    assert same(b.gather([a.address], "x", **flags), x)
    assert b.stat(a.address, "x", newest=truth).step == 4 and not loan.released.done()
    ref = a.publish("once", x)
    assert same(b.receive(ref, peek=truth), b.receive(ref))
