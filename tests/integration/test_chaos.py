"""Random transfers meet random faults. --seed chooses both, though not the machine's timing.

The first daemon is never killed, so that whatever it leaks stays to be found.
"""

import collections
import contextlib
import random
import re
import signal
import time
from types import SimpleNamespace

import pytest
from harness import KIB, MIB, Failure, eventually
from harness.checks import WAIT
from harness.scenes import UNTOUCHED, transfer
from rdma_scenes import port_down, silenced

FAULTS = ("kill client", "stop client", "kill daemon", "stop daemon", "cut link", "upgrade")
RAIL_FAULTS = ("cut cable", "port down")
GAUGES = (
    "clients regions memory_bytes registered_bytes live_registrations queue_pairs tensors "
    "parked_requests receives debug_table_bytes"
).split()
QUARANTINED = 4  # how many returned buffers each client goes on watching
# A fault's length is drawn around `silence`, so that some outlast the link and some do not.
PACES = {
    "tcp": SimpleNamespace(silence=0.3, largest=12 * MIB, delay=0.004),
    "rdma": SimpleNamespace(silence=2.0, largest=3 * MIB, delay=0.1),
}


class Actor:
    """A client, with the buffers that it has got back and nothing may write."""

    def __init__(self, daemon):
        self.daemon, self.client = daemon, daemon.client()
        self.returned = collections.deque()

    def watch(self, buffer):
        self.returned.append(buffer.fill(UNTOUCHED))
        self.inspect(keep=QUARANTINED)

    def inspect(self, keep=0):
        while len(self.returned) > keep:
            buffer = self.returned.popleft()
            buffer.check(UNTOUCHED)
            buffer.free()


class Transfer:
    def __init__(self, number, choose, producer, reader, pace):
        self.key = {"name": f"chaos{number % 3}", "step": number}
        self.seed, self.producer, self.reader = number, producer, reader
        self.source, self.source_boot = producer.daemon, producer.daemon.process
        self.destination_boot = reader.daemon.process
        self.size = choose.choice([9, 4 * KIB, 300 * KIB, *[choose.randrange(pace.largest)] * 3])
        self.options = {"checksum": choose.random() < 0.7}
        self.lent = producer.client.alloc(self.size, number) if choose.random() < 0.6 else None
        self.buffer = reader.client.alloc(self.size) if choose.random() < 0.8 else None
        self.is_low = choose.random() < 0.3
        self.is_early = choose.random() < 0.3
        self.ending = choose.choice(["wait", "wait", "wait", "cancel", "deadline"])
        self.timeout = choose.uniform(0.001, pace.silence) if self.ending == "deadline" else 100
        self.outcome = None

    def publish(self):
        lending = {"buffer": self.lent, "lend": bool(self.lent), **self.options}
        self.published = self.producer.client.publish(
            size=self.size, seed=self.seed, **self.key, **lending
        )

    def ask(self):
        options = {"into": self.buffer, "timeout": self.timeout, "low_priority": self.is_low}
        self.op = self.reader.client.start_receive(
            self.source, seed=self.seed, **options, **self.key
        )

    def source_died(self):
        return self.source.process is not self.source_boot or not self.source.running

    def destination_died(self):
        return self.reader.daemon.process is not self.destination_boot

    def collect(self, timeout):
        """Takes back, and at once overwrites, whatever has been returned or released."""
        if not self.outcome and not self.reader.client.killed:
            self.outcome = self.op.outcome(timeout)
            if self.outcome == "OK":
                assert self.op.wait().shape == [self.size]
            if self.outcome and self.buffer:
                self.reader.watch(self.buffer)
        if self.lent and not self.producer.client.killed and self.published.released(0):
            self.producer.watch(self.lent)
            self.lent = None

    def conclude(self, rescuer):
        if self.source_died() and not self.reader.client.killed:
            self.op.cancel()
        self.collect(110)
        if self.reader.client.killed:
            self.outcome = "reader killed"
        else:
            self.judge()
        if self.reader.client.killed or self.destination_died():
            with contextlib.suppress(Failure):  # it may or may not have been confirmed
                rescuer.client.remove(**self.key)
        if self.lent and not self.producer.client.killed:
            assert self.published.released(), "a lent tensor was never released"
            self.collect(0)
        for actor, op in ((self.reader, self.op), (self.producer, self.published)):
            if not actor.client.killed:
                op.free()

    def judge(self):
        allowed = {"OK"}
        if self.ending == "cancel" or self.source_died():
            allowed.add("CANCELLED")
        if self.ending == "deadline":
            allowed |= {"DEADLINE_EXCEEDED", "UNAVAILABLE"}
        if self.source_died() or self.destination_died():
            allowed.add("UNAVAILABLE")
        assert self.outcome in allowed, (self.key, self.ending, self.op.answer)
        if self.outcome != "OK" and not self.source_died():
            self.reader.client.receive(self.source, seed=self.seed, **self.key).free()


class Chaos:
    def __init__(self, cluster, seed, encrypt):
        self.cluster, self.pace = cluster, PACES[cluster.transport]
        self.choose = random.Random(seed)
        silence = self.pace.silence
        # With no lease running out, only a restart can make a delivered tensor appear again.
        timeouts = {"peer": silence, "grace": silence / 2, "lease": 3600, "rdma_retry": 0.1}
        self.settings = {f"timeouts.{key}": f"{int(t * 1000)}ms" for key, t in timeouts.items()}
        # The larger tensors pass limits.arriving, and so come in parts.
        self.settings |= {"limits.arriving": self.pace.largest // 2, "tcp.encrypt": encrypt}
        self.daemons = cluster.pair(self.settings)
        self.actors = []
        self.numbers = iter(range(1, 1 << 30))
        self.struck, self.outcomes = collections.Counter(), collections.Counter()

    def recruit(self):
        for actor in [actor for actor in self.actors if actor.client.killed]:
            self.actors.remove(actor)
            actor.daemon.clients.remove(actor.client)
            actor.client.close()
        for daemon in self.daemons:
            present = sum(actor.daemon is daemon for actor in self.actors)
            self.actors += [Actor(daemon) for _ in range(2 - present)]

    def plan(self):
        producer = self.choose.choice(self.actors)
        remote = [actor for actor in self.actors if actor.daemon is not producer.daemon]
        reader = self.choose.choice(self.actors if self.choose.random() < 0.2 else remote)
        return Transfer(next(self.numbers), self.choose, producer, reader, self.pace)

    @contextlib.contextmanager
    def fault(self, kind):
        """Yields the actors that cannot be spoken to meanwhile."""
        actor = self.choose.choice(self.actors)
        if kind == "kill client":
            actor.client.kill()
            yield []
        elif kind == "stop client":
            actor.client.process.send_signal(signal.SIGSTOP)
            try:
                yield [actor]
            finally:
                actor.client.process.send_signal(signal.SIGCONT)
        elif kind == "kill daemon":
            self.daemons[1].kill()
            yield []
            self.daemons[1].start()
        elif kind == "upgrade":
            with actor.daemon.probe() as client:
                client.query("upgrade", timeout=WAIT)
            yield []
        elif kind in RAIL_FAULTS:
            near, far = self.choose.sample(self.daemons, 2)
            cable = self.choose.randrange(2)
            pull = port_down(near.host, f"eth{cable}")
            with silenced(near, far, cable) if kind == "cut cable" else pull:
                yield []
        else:
            with actor.daemon.frozen() if kind == "stop daemon" else self.cluster.cut():
                yield []

    def round(self, kind):
        self.recruit()
        transfers = [self.plan() for _ in range(self.choose.randint(2, 5))]
        delay = self.choose.uniform(0, self.pace.delay)
        length = self.pace.silence * self.choose.choice([0, 0.1, 0.1, 0.7, 1.5])
        for each in transfers:
            each.ask() if each.is_early else each.publish()
        for each in transfers:
            each.publish() if each.is_early else each.ask()
        time.sleep(delay)
        if any(each.op.outcome(0) is None for each in reversed(transfers)):
            self.struck[kind] += 1
        with self.fault(kind) as silent:
            awake = [t for t in transfers if t.reader not in silent and t.producer not in silent]
            for each in awake:
                if each.ending == "cancel" and not each.reader.client.killed:
                    each.op.cancel()
            for _ in range(3):
                time.sleep(length / 3 if kind.startswith(("stop", "cut", "port")) else 0)
                for each in awake:
                    each.collect(0)
        self.recruit()
        for each in transfers:
            each.conclude(next(actor for actor in self.actors if actor.daemon is each.source))
            self.outcomes[each.outcome] += 1
        for daemon in self.daemons:
            daemon.wait_for(tensors=0, receives=0, parked_requests=0)

    def holdings(self):
        """What the idle daemons hold, with every lane of their link open."""
        for daemons in (self.daemons, reversed(self.daemons)):
            transfer(*daemons, size=2 * MIB)
        for daemon in self.daemons:
            # A reader's debug table stays until its SETTLE is acknowledged.
            daemon.wait_for(clients=1, regions=0, tensors=0, parked_requests=0, debug_table_bytes=0)
        held = []
        for daemon in self.daemons:
            with daemon.probe() as client:
                counters = client.query("status")["counters"]
                held.append({"descriptors": daemon.descriptors()})
            # The asking connection's own buffer varies with how its bytes arrive.
            assert counters["bookkeeping_bytes"] < 6 * KIB
            held[-1].update({gauge: counters[gauge] for gauge in GAUGES})
        return held

    def steady_holdings(self):
        first = self.holdings()
        for now, then in zip(self.holdings(), first):
            assert now == then
        return first

    def dismiss(self):
        for actor in self.actors:
            actor.inspect()
        self.actors.clear()
        for daemon in self.daemons:
            daemon.close_clients()


def run_chaos(cluster, seed, faults, encrypt=True):
    chaos = Chaos(cluster, seed, encrypt)
    survivor = chaos.daemons[0]
    start = eventually(chaos.steady_holdings)
    heap, rounds = survivor.memory(), 0
    kinds = FAULTS + (RAIL_FAULTS if cluster.transport == "rdma" else ())
    while chaos.struck.total() < faults or rounds < len(kinds):
        chaos.round(kinds[rounds % len(kinds)])
        rounds += 1
    chaos.dismiss()

    def is_back_at_the_start():
        for now, then in zip(chaos.holdings(), start):
            assert now == then
        return True

    eventually(is_back_at_the_start)
    growth = survivor.memory() - heap
    print(f"\n{cluster.transport}, seed {seed}: {rounds} faults")
    print(f"  of them with receives in progress: {dict(chaos.struck)}")
    print(f"  first attempts: {dict(chaos.outcomes)}\n  heap growth: {growth // KIB} KiB")
    assert chaos.outcomes["OK"] and len(chaos.outcomes) > 1
    # A sanitizer holds freed memory back, and reports leaks itself.
    assert growth < 16 * MIB or re.search(r"lib[at]san|/[at]san/", survivor.proc("maps"))


def test_chaos(cuttable, pytestconfig):
    run_chaos(cuttable, pytestconfig.option.seed, {"tcp": 20, "rdma": 5}[cuttable.transport])


@pytest.mark.parametrize("transport", ["tcp"])
@pytest.mark.parametrize("faults", [20, pytest.param(1000, marks=pytest.mark.long)])
def test_chaos_unencrypted(cuttable, pytestconfig, faults):
    """Only here does the kernel read a sender's pages after the daemon has handed them over."""
    run_chaos(cuttable, pytestconfig.option.seed + 1, faults, encrypt=False)


@pytest.mark.long
def test_chaos_at_length(cuttable, pytestconfig):
    run_chaos(cuttable, pytestconfig.option.seed, {"tcp": 1000, "rdma": 100}[cuttable.transport])
