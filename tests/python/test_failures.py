"""Exceptions, promises and call stacks."""

import gc
import inspect
import json
import pickle
import re
import subprocess
import weakref

import pytest
import tensord
from support import PATIENCE, await_parked, numbers

CLASSES = sorted(tensord.Error.__subclasses__(), key=lambda kind: kind.code)


def next_line():
    return f'test_failures.py", line {inspect.currentframe().f_back.f_lineno + 1}'


def test_every_status_has_a_class_that_crosses_hosts_and_pickles(a, b):
    assert [kind.code for kind in CLASSES] == list(range(1, 17))
    for kind in CLASSES:
        a.fail("x", kind("the cause"), kind.code)
        error = b.receive_async(a.address, "x", kind.code).exception()
        assert type(error) is kind and error.message == "the cause" and kind.status in str(error)
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.details) == (kind, str(error), error.details)


def test_no_daemon_is_one_clear_line(tmp_path):
    with pytest.raises(tensord.UnavailableError, match="missing") as caught:
        tensord.connect(tmp_path / "missing")
    assert "\n" not in str(caught.value) and "start one" in str(caught.value)


def test_a_timeout_shows_the_readers_line(a, b, daemons):
    a.publish("x", numbers(2), step=4)
    with pytest.raises(TimeoutError) as caught:
        line = next_line()
        b.receive(a.address, "x", step=5, timeout=0.05)
    assert line in str(caught.value) and "step=5, timeout=0.05" in str(caught.value)
    assert "_futures.py" not in str(caught.value)
    with daemons[1].connect(call_sites=False) as td, pytest.raises(TimeoutError) as caught:
        td.receive(a.address, "x", step=6, timeout=0.05)
    assert "test_failures.py" not in str(caught.value)


def test_a_mismatch_shows_where_the_tensor_was_published(a, b):
    line = next_line()
    ref = a.publish("x", numbers(2))
    with pytest.raises(tensord.InvalidArgumentError, match=line):
        b.receive(ref, out=numbers(3))


def nested_model(torch, action):
    class Leaf(torch.nn.Module):
        def forward(self, x):
            return action(x)

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Sequential(Leaf()) for _ in range(3))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

    return Net()


def test_an_exception_reaches_every_reader_with_its_module_path(a, b, c, torch):
    line = next_line()
    model = nested_model(torch, lambda x: x - 1 if x else 1 // x)
    early = b.receive_async(a.address, "out/early", 3)
    with pytest.raises(ZeroDivisionError), a.producing("out/", 3):
        a.publish("out/done", numbers(2), 3)
        model(2)
    for error in early.exception(), c.receive_async(a.address, "out/late", 3).exception():
        assert isinstance(error, tensord.UnknownError) and "ZeroDivisionError" in error.message
        assert "top(Net).layers.2(Sequential).0(Leaf)" in str(error) and line in str(error)
        assert re.search(r"1 // x\)\n +~{6} <--- HERE", str(error))
    assert b.receive(a.address, "out/done", 3).shape == (2,)


def test_one_line_in_many_modules_is_many_sites(a, b, torch):
    errors = []

    def ask(step):
        errors.append(b.receive_async(a.address, "x", step, timeout=0.01).exception())
        return step + 1

    model = nested_model(torch, ask)
    for first in 0, 3:
        model(first)
    paths = [re.search(r"top\(Net\)\.layers\.(\d)", str(error))[1] for error in errors]
    assert paths == list("012012")
    watch = weakref.ref(model)
    errors.clear()
    del model
    gc.collect()
    assert watch() is None


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        (MemoryError(), tensord.ResourceExhaustedError),
        (KeyboardInterrupt(), tensord.CancelledError),
        (ValueError("nul\0 lone\udc80 " + "long" * 9000), tensord.InvalidArgumentError),
        (Unprintable(), tensord.UnknownError),
    ],
    ids=lambda value: getattr(value, "status", ""),
)
def test_any_exception_breaks_the_promise(a, b, raised, kind):
    with pytest.raises(type(raised)), a.producing("out/"):
        raise raised
    with pytest.raises(kind, match=type(raised).__name__):
        b.receive(a.address, "out/x")


def test_a_crash_reaches_readers_at_once(a, b, script):
    producer = script(
        """
        with tensord.connect(sys.argv[1]).producing("out/", 9):
            print(flush=True)
            time.sleep(999)
        """,
        a.socket,
    )
    producer.stdout.readline()
    future = b.receive_async(a.address, "out/x", 9, timeout=999)
    await_parked(a)
    producer.kill()
    error = future.exception(PATIENCE)
    assert isinstance(error, tensord.AbortedError) and 'script0.py", line 3' in str(error)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_archive_is_a_debug_table(a, b, torch, tmp_path):
    class Inner(torch.nn.Module):
        def forward(self, x):
            return x.relu()

    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def forward(self, x):
            return self.inner(x)

    path = tmp_path / "model.ptl"
    torch.jit.script(Outer())._save_for_lite_interpreter(str(path), _save_mobile_debug_info=True)
    handles = symbolize(path)
    handle = next(each["handle"] for each in handles if each["op"] == "aten::relu")
    a.fail("x", tensord.InternalError("no"), site=a.add_archive(path).site(handle))
    with pytest.raises(tensord.InternalError, match=r"(?s)top\(Outer\)\.inner\(Inner\).*x.relu"):
        b.receive(a.address, "x")
    with pytest.raises(tensord.Error):
        a.add_archive(b"not an archive")


def symbolize(path):
    command = [tensord.daemon.program("tensorctl"), "symbolize", path, "--json"]
    return json.loads(subprocess.check_output(command))["handles"]
