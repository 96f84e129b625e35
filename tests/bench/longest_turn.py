"""The most CPU time that one turn of a daemon's loop takes, around events at the full limits.

Each event gets new daemons, since the figure counts from the start. Fails if a turn takes more than
10 ms, or if a daemon loses a healthy peer. A virtual machine counts a pause of its own as CPU time,
which can only add, so an event that misses is tried again and its best attempt counts.
"""

import argparse
import contextlib
import re
import resource
import sys
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(TESTS), str(TESTS / "integration")]

from harness import Cluster  # noqa: E402
from harness.host import agent_host  # noqa: E402
from harness.scenes import await_parking, parked, transfer  # noqa: E402
from load import fill_table  # noqa: E402

TENSORS, RECEIVES, CLIENTS = 4_000_000, 1_000_000, 4000
TURN_MAX = 0.010
PATIENCE = 900


class Scene:
    """A hub, a peer that takes part in the event, and a peer that only waits for a tensor."""

    def __init__(self, cluster, share):
        self.tensors, self.receives, self.clients = (
            round(count * share) for count in (TENSORS, RECEIVES, CLIENTS)
        )
        self.hub, self.peer, self.bystander = (cluster.daemon() for _ in range(3))
        options = {"fail_fast": True, "timeout": 3600, "seed": 1}
        self.waiting = parked(self.hub, self.bystander.client(), "afterwards", **options)
        self.client = self.hub.client()
        self.before = None

    def fill(self, **options):
        fill_table(self.client, self.tensors, **options)

    def park(self, reader, **options):
        """Many receives of `reader` wait at the hub."""
        options |= {"count": self.receives, "timeout": 3600}
        receives = reader.start_receive(self.hub, "model/never", **options)
        await_parking(self.hub, receives, self.receives + 1, PATIENCE)
        return receives

    def longest_turn(self):
        daemons = [daemon for daemon in (self.hub, self.peer) if daemon.running]
        return max(daemon.status()["longest_turn_s"] for daemon in daemons)

    def begin(self):
        self.before = self.longest_turn()

    def settle(self, **gauges):
        self.hub.wait_for(PATIENCE, parked_requests=1, receives=0, **gauges)


def clear(scene):
    scene.fill()
    scene.begin()
    scene.client.remove("model/", prefix=True)
    scene.settle(tensors=0)


def abort(scene):
    scene.fill(same_step=True)
    scene.begin()
    scene.client.fail("model/", "ABORTED", prefix=True)
    scene.settle(tensors=1)


def expiry(scene):
    """Every lifetime ends at the same moment."""
    start = time.monotonic()
    fill_table(scene.client, scene.tensors // 10)
    filling_time = 10 * (time.monotonic() - start)
    scene.client.remove("model/", prefix=True)
    scene.fill(expires_at=time.monotonic() + 3 * filling_time)
    assert scene.hub.counters()["tensors"] == scene.tensors, "some expired during the filling"
    scene.begin()
    scene.settle(tensors=0)


def publisher_dies(scene):
    scene.fill()
    scene.begin()
    scene.client.kill()
    scene.hub.wait_for(PATIENCE, clients=1)
    scene.hub.client().remove("model/", prefix=True)
    scene.settle(tensors=0, regions=0)


def local_reader_dies(scene):
    scene.park(scene.client)
    scene.begin()
    scene.client.kill()
    scene.settle()


def remote_reader_dies(scene):
    reader = scene.peer.client()
    scene.park(reader)
    scene.begin()
    reader.kill()
    scene.settle()
    scene.peer.wait_for(PATIENCE, receives=0)


def readers_daemon_dies(scene):
    scene.park(scene.peer.client())
    scene.begin()
    scene.peer.kill()
    scene.settle()


def link_comes_back(scene):
    """Every receive is sent again, after the source has been silent for too long."""
    scene.park(scene.peer.client())
    scene.begin()
    with scene.peer.frozen():
        scene.settle(links_lost=1)
    scene.hub.wait_for(PATIENCE, parked_requests=scene.receives + 1)


def one_failure_answers_all(scene):
    """Each receive gets a report of its own."""
    receives = scene.park(scene.peer.client(), same_step=True)
    scene.begin()
    scene.client.fail("model/never")
    assert receives.tally(scene.receives, PATIENCE) == {"INTERNAL": scene.receives}
    scene.settle()


def one_publish_answers_all(scene):
    receives = scene.park(scene.peer.client(), same_step=True, mode="stat")
    scene.begin()
    scene.client.publish("model/never", keep=True)
    assert receives.tally(scene.receives, PATIENCE) == {"OK": scene.receives}
    scene.settle()


def queries(scene):
    scene.fill()
    scene.park(scene.client)
    for _ in range(scene.clients):
        scene.client.demand("join", socket=scene.hub.socket)
    scene.begin()
    for topic in "status", "list", "waits", "failures", "doctor":
        scene.client.query(topic)


EVENTS = [
    clear,
    abort,
    expiry,
    publisher_dies,
    local_reader_dies,
    remote_reader_dies,
    readers_daemon_dies,
    link_comes_back,
    one_failure_answers_all,
    one_publish_answers_all,
    queries,
]


def measure(host, event, share):
    with contextlib.closing(Cluster((host, host), "tcp")) as cluster:
        scene = Scene(cluster, share)
        event(scene)
        longest = scene.longest_turn()
        scene.hub.client().publish("afterwards", seed=1)
        is_peer_kept = scene.waiting.outcome() == "OK"
        transfer(scene.bystander, scene.hub)
        for daemon in cluster.daemons:  # a clean stop of a full table is slow, and not measured
            if daemon.running:
                daemon.kill()
            for client in daemon.clients:
                client.kill()
    return scene.before, longest, is_peer_kept


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=lambda path: Path(path).resolve(), default="build")
    parser.add_argument("--share", type=float, default=1, help="of the full limits")
    parser.add_argument("--only", default="", help="a regular expression for the events to run")
    parser.add_argument("--attempts", type=int, default=3)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"{'longest turn, ms':26}{'before':>8}{'after':>8}")
    is_met = True
    with agent_host("this machine", options.build, "127.0.0.1") as host:
        for event in EVENTS:
            if not re.search(options.only, event.__name__):
                continue
            for _ in range(options.attempts):
                before, after, is_peer_kept = measure(host, event, options.share)
                remark = "" if is_peer_kept else "  lost a healthy peer"
                print(
                    f"{event.__name__:26}{before * 1e3:8.1f}{after * 1e3:8.1f}{remark}", flush=True
                )
                is_met &= is_peer_kept
                if after <= TURN_MAX:
                    break
            is_met &= after <= TURN_MAX
    print("met" if is_met else "MISSED")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
