"""A report tells no less than Python's own traceback, and quotes only the code that ran."""

import asyncio
import concurrent.futures
import contextlib
import importlib
import inspect
import random
import re
import subprocess
import sys
import traceback
import unicodedata

import pytest
import tensord
from support import ROUNDS, numbers

GAP = re.compile(r"\[\.\.\. (\d+) bytes left out \.\.\.\]")


def passed_on(producer, reader, job, step=0):
    """What `job` raises in the producer, and the error that the reader gets for it."""
    try:
        with producer.producing("out/", step):
            job()
    except Exception as raised:
        return raised, reader.receive_async(producer.address, "out/x", step).exception()
    raise AssertionError("the job did not raise")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a module, and imports it or loads it again."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_import(text):
        (tmp_path / "stage.py").write_text(text)
        sys.modules.pop("stage", None)
        importlib.invalidate_caches()
        return importlib.import_module("stage")

    yield write_and_import
    sys.modules.pop("stage", None)


def generated_program(chance):
    """Each function calls the one before it, and does something else with its exception."""
    count = chance.randrange(2, 7)
    words = lambda: f"cause {chance.randrange(10**6)}"  # noqa: E731
    firsts = [
        lambda: f"return {{}}[{words()!r}]",
        lambda: f"raise ValueError({words()!r} + '\\n' + 'second line ' * 300 + {words()!r})",
        lambda: (
            f"return (len('{'重み' * chance.randrange(90)}')\n"
            f"        + None\n        + {chance.random()})"
        ),
        lambda: "compile('def broken(:', 'made.py', 'exec')",
    ]
    handlers = [
        lambda: f"raise RuntimeError({words()!r}) from error",
        lambda: f"raise OSError({words()!r})",
        lambda: f"raise LookupError({words()!r}) from None",
        lambda: "None.close()",
        lambda: "raise",
    ]
    if sys.version_info >= (3, 11):
        handlers += [
            lambda: f"error.add_note({words()!r} + '\\n' + {words()!r}); raise",
            lambda: f"raise ExceptionGroup({words()!r}, [error, TypeError({words()!r})]) from None",
        ]
    text = f"def f0():\n    {chance.choice(firsts)()}\n"
    for n in range(1, count):
        text += f"def f{n}():\n    try:\n        f{n - 1}()\n    except Exception as error:\n"
        text += f"        {chance.choice(handlers)()}\n"
    return text + f"run = f{count - 1}\n"


def test_a_report_has_every_line_of_the_traceback(a, b, load):
    framing = (
        r"Traceback \(|Exception Group Traceback|During handling|The above exception|[-+~^ \d]*$"
    )
    for seed in range(60 * ROUNDS):
        raised, error = passed_on(a, b, load(generated_program(random.Random(seed))).run, seed)
        for line in "".join(traceback.format_exception(raised)).splitlines():
            line = line.lstrip(" |+").rstrip()
            assert re.match(framing, line) or line in str(error), (seed, line, str(error))


def test_a_cause_in_a_pool_is_named(a, b, load):
    stage = load("def tokenize():\n    return {}['vocabulary']\n")
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        _, error = passed_on(a, b, pool.submit(stage.tokenize).result)
    assert "in tokenize\n      return {}['vocabulary']" in str(error)


def test_a_failure_keeps_its_origin_down_a_pipeline(daemons, load):
    stage = load("def tokenize():\n    return {}['vocabulary']\n")
    with contextlib.ExitStack() as stack:
        stages = [
            stack.enter_context(daemons[n % 3].connect(process=f"stage{n}", namespace=None))
            for n in range(5)
        ]
        stack.callback(lambda: [td.clear("") for td in stages])
        with contextlib.suppress(KeyError), stages[0].producing("0/"):
            stage.tokenize()
        for n in 1, 2, 3:
            with contextlib.suppress(tensord.Error), stages[n].producing(f"{n}/"):
                stages[n].receive(stages[n - 1].address, f"{n - 1}/x")
        error = stages[4].receive_async(stages[3].address, "3/x").exception()
    assert re.findall(r"failed on \S+ in (stage\d)", str(error)) == [
        f"stage{n}" for n in (3, 2, 1, 0)
    ]
    assert str(error).endswith(
        "return {}['vocabulary']\n             ~~~~~~~~~~~~~~~~ <--- HERE"
    ) or (sys.version_info < (3, 11))
    assert "in tokenize" in error.details["producer"]["origin"]


def test_a_host_that_shares_no_source_shares_none_of_a_cause(start_daemon, b, load):
    stage = load(
        "def run():\n    try:\n        int('secret code'[:1])\n"
        "    finally:\n        [].secret_too()\n"
    )
    with start_daemon(**{"daemon.share_source": False}) as daemon, daemon.connect() as td:
        _, error = passed_on(td, b, stage.run)
        own = td.receive_async("local", "out/x").exception()
    assert "ValueError" in str(error) and "line 3, in run" in str(error)
    assert "secret code" not in str(error) + str(error.details) and "secret code" in str(own)


def test_source_is_that_of_the_code_that_ran_or_is_marked(a, b, load, tmp_path):
    def blamed(job, step):
        return passed_on(a, b, job, step)[1].details["producer"]["frames"][-1]

    old = load("def run():\n    return 1 + None\n")
    assert blamed(old.run, 0)["source"] == "return 1 + None"
    new = load("def run():\n    return [1, 2, 3][7]\n")
    assert blamed(new.run, 1)["source"] == "return [1, 2, 3][7]"
    assert "has changed" in blamed(old.run, 2)["source"] and not blamed(old.run, 3)["text"]
    (tmp_path / "stage.py").write_text("def run():\n    return [1, 2, 3][7]\ndef more(): pass\n")
    assert blamed(new.run, 4)["source"] == "return [1, 2, 3][7]"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python knows no columns")
@pytest.mark.parametrize("text", ["重みの名前", "e\u0301e\u0301", "🙂x"])
def test_the_underline_counts_columns(a, b, load, text):
    _, error = passed_on(a, b, load(f"def run():\n    len('{text}') + (1 + None)\n").run)
    source, marks = str(error).splitlines()[-2:]
    before = [c for c in source[: source.index("1 + None")] if not unicodedata.combining(c)]
    assert marks.index("~") == sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in before)
    assert marks.count("~") == len("1 + None")


@pytest.mark.parametrize("size", [2100, 5000, 100_000])
def test_a_long_message_loses_its_middle_and_counts_it(a, b, size):
    message = "start" + "é" * (size // 2) + "the cause"
    a.fail("x", tensord.InternalError(message))
    error = b.receive_async(a.address, "x").exception()
    head, count, tail = GAP.split(error.message)
    assert head.startswith("start") and tail.endswith("the cause")
    assert len((head + tail).encode()) + int(count) == len(message.encode())
    assert (message in str(error)) == (size < 30_000)


@pytest.mark.parametrize("depth", [400, 5000])
def test_a_deep_stack_loses_its_middle_and_counts_it(a, b, depth):
    def descend(levels):
        return descend(levels - 1) if levels else 1 + None

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + depth)
    try:
        stack = passed_on(a, b, lambda: descend(depth))[1].details["producer"]
    finally:
        sys.setrecursionlimit(limit)
    assert len(stack["frames"]) + stack["omitted"] == len(inspect.stack(0)) + 3 + depth
    assert stack["frames"][0]["function"] == inspect.stack(0)[-1].function


def test_a_receive_in_a_pool_names_the_line_that_handed_it_over(a, b):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        first = pool.submit(b.receive, a.address, "x", timeout=0.01)
        second = pool.submit(b.receive, a.address, "y", timeout=0.01)
    assert 'pool.submit(b.receive, a.address, "x"' in str(first.exception())
    assert 'pool.submit(b.receive, a.address, "y"' in str(second.exception())

    async def in_thread():
        await asyncio.to_thread(b.receive, a.address, "z", timeout=0.01)

    with pytest.raises(TimeoutError, match="in in_thread"):
        asyncio.run(in_thread())
    kept = b.receive
    with pytest.raises(TimeoutError, match=r"kept\(a.address"):
        kept(a.address, "x", timeout=0.01)
    assert kept == b.receive and "Receives" in kept.__doc__
    assert "timeout" in inspect.signature(kept).parameters


def test_a_receive_that_does_not_wait_names_its_line_and_logs_nothing(a, b):
    before = b.failures()
    error = b.receive_async(a.address, "absent", wait=False).exception()
    assert isinstance(error, tensord.NotFoundError) and '"absent", wait=False' in str(error)
    assert b.failures() == before
    a.publish("absent", numbers(1))


def test_an_origin_survives_an_upgrade(start_daemon, b):
    with start_daemon() as daemon, daemon.connect() as td:
        with pytest.raises(RuntimeError), td.producing("x"):
            raise RuntimeError("the outer one") from KeyError("the first cause")
        program = tensord.daemon.program("tensorctl")
        subprocess.run([program, "--socket", daemon.socket, "upgrade"], check=True)
        with pytest.raises(tensord.UnknownError, match="caused by KeyError: 'the first cause'"):
            b.receive(daemon.address, "x")
