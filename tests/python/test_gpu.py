"""Arrays on a GPU, through DLPack and __cuda_array_interface__."""

import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest
import tensord
from gpu_support import MIB, noise, zeros_like
from support import ROUNDS, eventually, published, same, sending

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("lend", [False, True])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (3, 1000, 1001)])
def test_from_one_gpu_to_another(gpu, other_gpu, a, b, export, shape, lend):
    x = noise(*shape)
    ref = a.publish("x", export(gpu.array(x)), lend=lend and x.size)
    out = zeros_like(other_gpu, x)
    given = export(out)
    assert b.receive(ref, out=given) is given
    assert same(out.download(), x)


def test_a_snapshot_comes_after_the_stream_and_is_whole_at_return(gpu, a, b, export):
    x, stream = noise(300_000), gpu.stream()
    array = zeros_like(gpu, x).upload(x, stream)
    ref = a.publish("x", export(array))
    array.fill_bytes(0)
    assert same(b.receive(ref), x)


def test_a_loan_returns_at_once_and_is_read_after_the_stream(gpu, a, b, export):
    x, stream = noise(300_000), gpu.stream()
    array = zeros_like(gpu, x)
    with stream.hold():
        loan = a.publish("x", export(array.upload(x, stream)), lend=True)
        with pytest.raises(tensord.DeadlineExceededError):
            b.receive(loan, timeout=0.2)
    assert same(b.receive(loan), x)
    assert loan.released.result() == "read"


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::2]])
def test_a_receive_waits_for_its_stream_and_holds_up_no_other(gpu, a, b, view):
    x, stream = noise(1000), gpu.stream()
    late, prompt = gpu.empty(2000, x.dtype)[view][:1000], zeros_like(gpu, x)
    ref = a.publish("x", x, readers=2)
    with stream.hold():
        waiting = b.receive_async(ref, out=late.fill_bytes(9, stream).array_interface())
        seen = threading.Event()
        b.receive_async(ref, out=prompt.array_interface()).add_done_callback(lambda _: seen.set())
        assert seen.wait(60) and same(prompt.download(), x)
        assert not waiting.done() and published(a) == [("x", 0)]
    waiting.result()
    assert same(late.download(stream), x)
    eventually(lambda: not published(a))


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::2]])
@pytest.mark.parametrize("end", ["timeout", "cancel", "interrupt"])
def test_a_receive_that_gives_up_on_its_stream_writes_nothing(gpu, a, b, end, view):
    x, stream = noise(1000), gpu.stream()
    out = gpu.empty(2000, x.dtype)[view][:1000]
    ref = a.publish("x", x)
    with stream.hold():
        given = out.fill_bytes(0, stream).array_interface()
        if end == "timeout":
            with pytest.raises(tensord.DeadlineExceededError, match="GPU stream"):
                b.receive(ref, out=given, timeout=1)
        elif end == "cancel":
            future = b.receive_async(ref, out=given)
            assert future.cancel() and isinstance(future.exception(), tensord.CancelledError)
        else:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                b.receive(ref, out=given)
    assert same(b.receive(ref), x)
    assert not out.download(stream).any()


def random_view(rng, shape):
    """A way to take a view of this shape from an array that is twice as large each way."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 2, -1, -2], len(shape))
    index = tuple(slice(None, None, step) for step in steps)
    within = tuple(slice(size) for size in shape)
    base = [2 * shape[dim] for dim in order]
    return base, lambda array: array.transpose(*np.argsort(order))[index][within]


@pytest.mark.parametrize("seed", range(30 * ROUNDS))
def test_random_views(gpu, a, b, seed, monkeypatch):
    monkeypatch.setattr(tensord._plan, "WAVE_BYTES", 700)
    rng = np.random.default_rng(seed)
    shape = [*rng.integers(1, 5, rng.integers(0, 3)), rng.choice([1, 3, 40])]
    (from_shape, from_view), (to_shape, to_view) = random_view(rng, shape), random_view(rng, shape)
    source, expected = noise(*from_shape, seed=seed), np.zeros(to_shape, rng.choice(["f4", "f8"]))
    out = gpu.array(expected)
    ref = a.publish(
        "x", from_view(gpu.array(source)).array_interface(), dtype=rng.choice([None, "float16"])
    )
    b.receive(ref, out=to_view(out).array_interface(), cast=True)
    to_view(expected)[...] = from_view(source)
    assert same(out.download(), expected)


def test_groups_mix_memories_and_keep_ties(gpu, other_gpu, a, b, export):
    x, y, z = noise(700, 800), noise(9, seed=1), noise(5, 5, seed=2)
    tied, host = export(gpu.array(x)), a.empty(z.shape)
    host[...] = z
    state = {"x": tied, "tied": tied, "y": export(other_gpu.array(y)), "z": host}
    for lend in (False, True):
        outs = {"x": zeros_like(other_gpu, x), "tied": zeros_like(gpu, x), "z": zeros_like(gpu, z)}
        ref = a.publish("g", state, int(lend), lend=lend, checksum=True)
        with sending(a, x.nbytes, x.nbytes + 9000):
            got = b.receive(
                ref, out={"y": None} | {key: export(each) for key, each in outs.items()}
            )
        assert same(got["y"], y)
        assert same(
            {key: each.download() for key, each in outs.items()}, {"x": x, "tied": x, "z": z}
        )


def test_tied_destinations_must_be_equal(gpu, a, b):
    x = noise(100)
    out = zeros_like(gpu, x)
    both = {"p": out.dlpack(), "q": out.dlpack()}
    b.receive(a.publish("same", {"p": x, "q": x.copy()}), out=both)
    assert same(out.download(), x)
    with pytest.raises(tensord.InvalidArgumentError, match="tied to one destination"):
        b.receive(a.publish("other", {"p": x, "q": x + 1}), out=both)
    eventually(lambda: published(a) == [("other", 0)])


def test_shards_and_slices(gpu, a, b, c):
    x = noise(600, 2000)
    whole = gpu.array(x)
    for rank, td in enumerate((a, b)):
        half = whole[:, 1000 * rank : 1000 * (rank + 1)].dlpack()
        shard = tensord.Shard(half, shape=x.shape, offset=(0, 1000 * rank))
        td.publish("w", {"w": shard}, rank=rank, ranks=2, run="r", keep=True, lend=rank)
    hosts, out = [a.address, b.address], zeros_like(gpu, x)
    rows = tensord.Shard(out[100:].dlpack(), shape=x.shape, offset=(100, 0))
    c.receive(hosts, "w", out={"w": rows})
    assert same(out[100:].download(), x[100:]) and not out[:100].download().any()
    c.receive(hosts, "w", index={"w": np.s_[:100, 900:1100]}, out={"w": out[:100, :200].dlpack()})
    assert same(out[:100, :200].download(), x[:100, 900:1100])


@pytest.mark.parametrize("how", ["snapshot", "lent", "cast"])
def test_blocks(gpu, a, b, how):
    caches = [noise(50, 4, 2, 16, seed=n) for n in range(3)]
    theirs = [gpu.array(each).dlpack() for each in caches]
    kind = "float16" if how == "cast" else "float32"
    ours = [gpu.array(np.zeros((20, 2, 4, 16), kind)).transpose(0, 2, 1, 3) for _ in caches]
    options = {"lend": how == "lent", "dtype": "float64" if how == "cast" else None}
    ref = a.publish("kv", tensord.Blocks(theirs, [40, 1, 7]), **options)
    b.receive(ref, out=tensord.Blocks([each.dlpack() for each in ours], [3, 19, 0]), cast=True)
    for cache, our in zip(caches, ours):
        expected = np.zeros((20, 4, 2, 16), kind)
        expected[[3, 19, 0]] = cache[[40, 1, 7]]
        assert same(our.download(), expected)


def test_blocks_follow_the_stream_of_the_call(gpu, a, b):
    x, stream = noise(8, 64), gpu.stream()
    cache = zeros_like(gpu, x)
    blocks = tensord.Blocks([cache.array_interface()], [2, 5])
    cache.upload(x, stream)
    assert same(b.receive(a.publish("kv", blocks))[0], x[[2, 5]])


def test_streams_queues_and_broadcasts(gpu, a, b, c):
    x = noise(900, 1000)
    array = gpu.array(x)
    views = {
        "whole": lambda m: m,
        "columns": lambda m: m[:, :500],
        "turned": lambda m: m.transpose(),
    }
    items = [(key, view(array).dlpack()) for key, view in views.items()]
    writer = threading.Thread(target=a.publish_stream, args=("s", items))
    writer.start()
    assert same(dict(b.receive_stream(a.address, "s")), {k: view(x) for k, view in views.items()})
    writer.join()

    loan = a.push("q", {"x": array.dlpack(), "n": 3}, lend=True)
    assert same(b.pull(a.address, "q")["x"], x) and loan.released.result() == "read"

    ref, outs = (
        a.publish("b", array.dlpack(), readers=2, lend=True),
        [zeros_like(gpu, x) for _ in "bc"],
    )
    for td, out in zip((b, c), outs):
        td.receive_broadcast(ref, hosts=[b.address, c.address], out=out.dlpack())
        assert same(out.download(), x)


def test_deltas_reach_a_gpu_whatever_it_holds(gpu, a, b):
    x = noise(2048, 2304)
    source, out = gpu.array(x), zeros_like(gpu, x)
    steps = b.subscribe([a.address], "w", out={"w": out.dlpack()})
    for step in range(3):
        x[step::97, 5] += 1
        a.publish("w", {"w": source.upload(x).dlpack()}, step, keep=True, keep_last=2, delta=True)
        if step == 2:
            out[1000, :10].fill_bytes(0)
        got = next(steps)
        assert same(out.download(), x)
        assert got.moved_bytes < x.nbytes / 20 if step else got.moved_bytes == x.nbytes


@pytest.mark.parametrize("end", ["read", "drop", "close"])
def test_lent_memory_is_held_until_its_release_and_no_longer(gpu, a, b, end):
    x = noise(100)
    given = gpu.array(x).array_interface()
    alive = weakref.ref(given)
    a.publish_async("x", given, lend=True)
    del given
    gc.collect()
    b.stat(a.address, "x")
    assert alive()
    if end == "read":
        assert same(b.receive(a.address, "x"), x)
    else:
        a.drop("x") if end == "drop" else a.close()
    eventually(lambda: gc.collect() is not None and not alive())
    eventually(lambda: not b.ls("x", peer=a.address) or end != "close")


def test_what_is_refused(gpu, a, b, export):
    x = noise(4, 4)
    array, ref = gpu.array(x), a.publish("x", x)
    with pytest.raises(tensord.InvalidArgumentError, match="read-only"):
        b.receive(ref, out=export(array, read_only=True))
    with pytest.raises(tensord.InvalidArgumentError, match="shape mismatch"):
        b.receive(ref, out=export(array[:2]))
    with pytest.raises(tensord.InvalidArgumentError, match="regular layout"):
        a.publish("y", export(array[::-1]), lend=True)
    with pytest.raises(tensord.FailedPreconditionError, match="GPU"):
        a.receive(a.publish("z", export(array), lend=True), mapped=True)
    stream = gpu.stream()
    given = array.fill_bytes(1, stream).array_interface()
    with stream.capture(), pytest.raises(tensord.FailedPreconditionError, match="capturing"):
        b.receive(ref, out=given)
    assert same(b.receive(ref), x)


def test_a_transfer_does_not_spoil_another_stream_s_capture(gpu, a, b):
    x = noise(50, 1000)
    source, out = gpu.array(x), zeros_like(gpu, x)
    with gpu.stream().capture():
        ref = a.publish("x", source[:, :100].array_interface(), lend=True)
        b.receive_async(ref, out=out[:, :100].array_interface()).result()
    assert same(out[:, :100].download(), x[:, :100])


@pytest.mark.test_driver
def test_a_failed_pin_is_only_slow_and_says_so(gpu, controls, a, b):
    x = noise(MIB)
    source, out = gpu.array(x), zeros_like(gpu, x)
    controls.profile("no-pin")
    with pytest.warns(RuntimeWarning, match="cannot be pinned"):
        ref = a.publish("x", source.dlpack(), readers=2)
    for options in ({}, {"index": np.s_[:]}):
        with pytest.warns(RuntimeWarning, match="cannot be pinned"):
            b.receive(ref, out=out.fill_bytes(0).dlpack(), **options)
        assert same(out.download(), x)


@pytest.mark.test_driver
def test_pinned_memory_is_given_back_as_other_memory_is(gpu, controls, daemons):
    source = gpu.array(noise(4 * MIB))
    with daemons[0].connect(idle_bytes=MIB) as td:
        for step in range(4):
            td.publish("x", source.dlpack(), step)
        assert controls.count("pinned_bytes") == 64 * MIB
        td.drop("x", None)
        eventually(lambda: td.memory().regions == controls.count("pinned_bytes") == 0)


def test_a_forked_child_uses_and_closes_clients_of_its_own(gpu, a, daemons):
    x = noise(MIB)
    ref = a.publish("x", gpu.array(x).dlpack())
    if (child := os.fork()) == 0:
        status = 1
        try:
            a.close()
            with daemons[1].connect(framework="numpy") as td:
                is_right = same(td.receive(ref), x)
            status = int(not is_right)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_host_transfers_never_load_the_driver(daemons, script):
    source = """
        with tensord.connect(sys.argv[1]) as td:
            td.receive(td.publish("x", np.ones((9, 9)).T), out=np.ones((9, 9)).T)
        print("libcuda" in open("/proc/self/maps").read())
    """
    assert script(source, daemons[0].socket).stdout.read() == "False\n"
