"""How long an upgrade pauses a daemon, by the number of tensors in its table.

Fails unless 100,000 tensors pause it for under a second, and ten times as many for under fifteen
times as long.
"""

import argparse
import contextlib
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(TESTS), str(TESTS / "integration")]

from harness import Cluster  # noqa: E402
from harness.host import agent_host  # noqa: E402
from load import fill_table  # noqa: E402

COUNTS, ROUNDS = (0, 10_000, 100_000, 1_000_000), 5


def upgrade_once(daemon, bystander):
    """Returns the pause as the daemon tells it, and the longest that a client's call took."""
    longest = 0
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(daemon.ctl_json, "upgrade")
        while not answer.done():
            start = time.monotonic()
            bystander.receive("local", "model/layer0", mode="stat")
            longest = max(longest, time.monotonic() - start)
            time.sleep(0.002)
    return answer.result()["pause_s"], longest


def measure(host, count):
    with contextlib.closing(Cluster((host, host), "tcp")) as cluster:
        daemon = cluster.daemon()
        fill_table(daemon.client(), max(count, 1))
        bystander = daemon.client()
        runs = [upgrade_once(daemon, bystander) for _ in range(ROUNDS)]
        daemon.wait_for(tensors=max(count, 1), upgrades=ROUNDS)
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=lambda path: Path(path).resolve(), default="build")
    seen = {}
    print(f"{'tensors':>9}{'pause, s':>10}{'longest call, s':>17}   (medians of {ROUNDS})")
    with agent_host("this machine", parser.parse_args().build, "127.0.0.1") as host:
        for count in COUNTS:
            pause, seen[count] = measure(host, count)
            print(f"{count:9}{pause:10.3f}{seen[count]:17.3f}", flush=True)
    growth = seen[1_000_000] / seen[100_000]
    is_met = seen[100_000] < 1 and growth < 15
    print(f"ten times the tensors take {growth:.1f} times as long: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
