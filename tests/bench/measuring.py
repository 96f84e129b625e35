"""Runs the contenders of one job in turn, round after round, and keeps what they cost."""

import statistics
import threading
from dataclasses import dataclass, field

GIB = 1 << 30
TICKS_PER_SECOND = 100  # USER_HZ
COSTED_RUN_FACTOR = 4  # a run whose CPU time counts is this much longer than a timed one


@dataclass
class Run:
    """`seconds` is for one transfer: the mean of a stream, or the median of round trips."""

    seconds: float
    p99: float | None = None
    moved: float | None = None  # bytes, where that is not simply the size


@dataclass
class Target:
    """`ours` must be at least `ratio` times as fast as the fastest of `beside`."""

    ours: str
    beside: tuple
    ratio: float | None  # None: shown, with no target
    of_p99: bool = False


@dataclass
class Job:
    """Each contender is a function from a count of transfers to a Run."""

    name: str
    size: int
    contenders: dict
    targets: list = field(default_factory=list)
    is_round_trip: bool = False
    least_count: int = 4
    has_company: bool = False  # other work runs too, so the hosts' CPU time says nothing
    fixed_count: int = 0  # for long runs: no trial runs, and so no CPU time or memory


def busy_seconds(hosts):
    """Of whole hosts, so that daemons, kernel threads and interrupts all count."""
    total = 0
    for host in set(hosts):
        user, nice, system, _, _, irq, softirq = map(int, host.read("/proc/stat").split()[1:8])
        total += user + nice + system + irq + softirq
    return total / TICKS_PER_SECOND


def memory_in_use(hosts):
    total = 0
    for host in set(hosts):
        fields = dict(line.split()[:2] for line in host.read("/proc/meminfo").decode().splitlines())
        total += (int(fields["AnonPages:"]) + int(fields["Shmem:"])) * 1024
    return total


def peak_memory_of(action, hosts):
    """Watching disturbs timing, so this is for a run that is not timed."""
    readings, done = [memory_in_use(hosts)], threading.Event()

    def watch():
        while not done.wait(0.02):
            readings.append(memory_in_use(hosts))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = action()
    finally:
        done.set()
        watcher.join()
    return result, max(readings) - readings[0]


class Contender:
    def __init__(self, job, run, hosts, seconds):
        self.job, self.run, self.hosts = job, run, hosts
        self.runs, self.count, self.memory = [], job.fixed_count, None
        if job.fixed_count:
            return
        count = max(job.least_count, int(seconds / 4 / run(job.least_count).seconds))
        second, self.memory = peak_memory_of(lambda: run(count), hosts)
        self.count = max(2 * job.least_count, int(seconds / second.seconds))

    def take_turn(self):
        self.runs.append(self.run(self.count))

    def cpu_seconds_of(self, count):
        before = busy_seconds(self.hosts)
        self.run(count)
        return busy_seconds(self.hosts) - before

    def cpu_seconds_each(self):
        """A long run less a short one, which takes off the cost of starting and of verifying."""
        least, extra = self.job.least_count, COSTED_RUN_FACTOR * self.count
        first, long, last = map(self.cpu_seconds_of, (least, least + extra, least))
        return (long - min(first, last)) / extra

    def summary(self):
        times = [run.seconds for run in self.runs]
        tails = [run.p99 for run in self.runs if run.p99]
        cost = None if self.job.has_company or self.job.fixed_count else self.cpu_seconds_each()
        return {
            "seconds": statistics.median(times),
            "runs": times,
            "p99_seconds": statistics.median(tails) if tails else None,
            "p99_runs": tails,
            "count": self.count,
            "moved_bytes": self.runs[-1].moved,
            "cpu_seconds_each": cost,
            "cpu_seconds_per_gib": cost and cost * GIB / self.job.size,
            "memory_bytes": self.memory,
        }


def compare(target, figures):
    """The median of the rounds' own ratios, so that a slow spell hits both sides."""
    runs = "p99_runs" if target.of_p99 else "runs"
    beside = min(target.beside, key=lambda name: statistics.median(figures[name][runs]))
    pairs = zip(figures[beside][runs], figures[target.ours][runs], strict=True)
    ratio = statistics.median(theirs / ours for theirs, ours in pairs)
    return {
        "ours": target.ours,
        "beside": beside,
        "of": "p99" if target.of_p99 else "median",
        "speed_ratio": ratio,
        "target": target.ratio,
        "met": None if target.ratio is None else ratio >= target.ratio,
    }


def measure(job, hosts, rounds, seconds):
    contenders = {name: Contender(job, run, hosts, seconds) for name, run in job.contenders.items()}
    for round_number in range(rounds):
        for contender in list(contenders.values())[:: -1 if round_number % 2 else 1]:
            contender.take_turn()
    figures = {name: contender.summary() for name, contender in contenders.items()}
    return {
        "name": job.name,
        "size": job.size,
        "is_round_trip": job.is_round_trip,
        "contenders": figures,
        "ratios": [compare(target, figures) for target in job.targets],
    }
