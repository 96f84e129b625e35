"""What the two daemons spend on one transfer. Unlike emulated speed, counts carry to hardware."""

import json
import re
import signal
import time

from programs import Tensord

IDLE_SECONDS = 10


def system_calls_during(tensord, action):
    tracers = [daemon.trace("-f", "-c") for daemon in tensord.daemons]
    action()
    total = 0
    for tracer in tracers:
        tracer.send_signal(signal.SIGINT)
        total += int(re.search(r"^.* total$", tracer.finish().stderr, re.M)[0].split()[3])
    return total


def per_transfer(hosts, settings, count):
    """A long run less a short one, for round trips (two transfers each) and for a stream."""
    counter_file = hosts[0].write(f"/tmp/tensord-allocations-{time.time_ns()}", bytes(8))
    hosts[1].write(counter_file, bytes(8))
    preload = hosts[0].program("tests/bench/count_allocations.so")

    def totals():
        counters = [daemon.counters() for daemon in tensord.daemons]
        files = [host.read(counter_file) for host in set(hosts)]
        return {
            "transfers": sum(each["content_writes"] for each in counters),
            "work_requests": sum(each["work_requests"] for each in counters),
            "doorbells": sum(each["doorbells"] for each in counters),
            "allocations": sum(int.from_bytes(each, "little") for each in files),
            "cpu_us": sum(daemon.cpu_seconds() for daemon in tensord.daemons) * 1e6,
        }

    def growth(action):
        before = totals()
        result = action()
        return {name: value - before[name] for name, value in totals().items()}, result

    figures = {}
    with Tensord(
        hosts, settings, {"LD_PRELOAD": preload, "ALLOCATIONS_FILE": counter_file}
    ) as tensord:
        runs = {"8 B round trips": tensord.round_trips(), "4 KiB stream": tensord.stream(4096, 256)}
        for name, run in runs.items():
            run(count // 10)
            short, _ = growth(lambda run=run: run(count // 10))
            long, _ = growth(lambda run=run: run(count))
            transfers = long.pop("transfers") - short["transfers"]
            figures[name] = {key: (long[key] - short[key]) / transfers for key in long}
            traced, calls = growth(lambda run=run: system_calls_during(tensord, lambda: run(count)))
            figures[name]["system_calls"] = calls / traced["transfers"]
    for host in set(hosts):
        host.run(["rm", counter_file])
    return figures


def wake_ups(daemon):
    threads = daemon.host.listdir(f"/proc/{daemon.process.pid}/task")
    texts = (daemon.proc(f"task/{thread}/status") for thread in threads)
    return sum(int(re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", text)[1]) for text in texts)


def idle(hosts, settings):
    def watch(daemon):
        time.sleep(1)
        before = wake_ups(daemon)
        time.sleep(IDLE_SECONDS)
        return {
            "wake_ups_per_second": (wake_ups(daemon) - before) / IDLE_SECONDS,
            "resident_mib": daemon.memory("VmRSS") / (1 << 20),
        }

    with Tensord(hosts, settings) as tensord:
        alone = watch(tensord.reader)
        tensord.link()
        return {"with no link": alone, "with one link": watch(tensord.reader)}


def protocol_alone(host):
    return {"one core": json.loads(host.run([host.program("tests/bench/protocol")]).stdout)}


def verbs_alone(host):
    return json.loads(host.run([host.program("tests/bench/verbs_cost")]).stdout)
