"""What tracing costs, in the CPU time of both daemons on the 4 KiB stream.

Fails unless a recording costs under 10%. With --without, a build of a tree that has no tracing
shows what it costs while it is off.
"""

import argparse
import contextlib
import signal
import statistics
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(TESTS), str(TESTS / "integration")]

from harness.checks import eventually  # noqa: E402
from harness.host import agent_host  # noqa: E402
from programs import Tensord  # noqa: E402
from tcp_jobs import KIB, PLAIN  # noqa: E402

TRANSFERS = 30_000


@contextlib.contextmanager
def recording(daemon):
    recorder = daemon.start_ctl("trace", "--peers", "--duration", "10m", "-o", "/dev/null")
    eventually(lambda: b"recording" in recorder.stderr)
    yield
    recorder.send_signal(signal.SIGINT)
    assert "warning" not in recorder.finish().stderr


def cost(tensord, is_on=False):
    """In microseconds for each transfer, with the handing over of the records."""
    before = sum(daemon.cpu_seconds() for daemon in tensord.daemons)
    with recording(tensord.reader) if is_on else contextlib.nullcontext():
        tensord.stream(4 * KIB, 1024)(TRANSFERS)
    return (sum(daemon.cpu_seconds() for daemon in tensord.daemons) - before) / TRANSFERS * 1e6


def show(name, costs, bases):
    ratios = [each / base for each, base in zip(costs, bases, strict=True)]
    low, middle, high = (100 * (each - 1) for each in statistics.quantiles(ratios))
    print(
        f"{name}: {statistics.median(costs):.2f} us against {statistics.median(bases):.2f}, "
        f"{middle:+.1f}% (quartiles {low:+.1f} and {high:+.1f})"
    )
    return middle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=lambda path: Path(path).resolve(), default="build")
    parser.add_argument("--without", type=lambda path: Path(path).resolve(), metavar="BUILD")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        pairs = []
        for build in filter(None, [options.build, options.without]):
            host = stack.enter_context(agent_host("this machine", build, "127.0.0.1"))
            pairs.append(stack.enter_context(Tensord((host, host), PLAIN)))
            cost(pairs[-1])
        rounds = [[cost(pairs[0], True), *map(cost, pairs)] for _ in range(options.rounds)]
    on, off, *without = zip(*rounds, strict=True)
    if without:
        show("off, beside no tracing", off, without[0])
    return 0 if show("on, beside off", on, off) < 10 else 1


if __name__ == "__main__":
    sys.exit(main())
