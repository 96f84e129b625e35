"""What the tests of RDMA devices and of paths share. The daemons' TCP runs over the first cable."""

import contextlib

from harness import KIB, eventually
from harness.cluster import PATIENT

FIRST_RAIL = {"rdma.device": "rxe0"}
SECOND_RAIL = {"rdma.device": "rxe1"}
BOTH_RAILS = {"rdma.device": "rxe0,rxe1"}
# A reader that is stopped takes only a few chunks, which holds a transfer in the middle.
SHORT_QUEUES = {"rdma.queue_depth": 16, "rdma.chunk_size": "4K"}
# With a fast adapter's chunks, a test's tensor would be one chunk, and so take one rail.
SMALL_CHUNKS = {"rdma.chunk_size": "32K"}
# Soft-RoCE takes a count of 7 to mean for ever.
FEW_RETRIES = {"rdma.retry_count": 6, "rdma.timeout": 15}
NOBODY = 65534
# Takes a daemon's process id and a count, and shuts down that many of its connections, each once it
# has carried a megabyte.
BREAK_BUSY_CONNECTIONS = """
import contextlib, ctypes, os, socket, struct, sys, time
pid, left = map(int, sys.argv[1:])
daemon, PIDFD_GETFD = os.pidfd_open(pid), 438
while left > 0:
    time.sleep(0.02)
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError, ValueError):
            if os.readlink(f"/proc/{pid}/fd/{fd}").startswith("socket:"):
                copy = ctypes.CDLL(None).syscall(PIDFD_GETFD, daemon, int(fd), 0)
                with socket.socket(fileno=copy) as s:
                    info = s.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                    if info[0] == 1 and sum(struct.unpack_from("QQ", info, 120)) > 1 << 20:
                        s.shutdown(socket.SHUT_RDWR)
                        left -= 1
"""


def start(lab, first, second):
    return tuple(lab.daemon({**PATIENT, **own}, on) for on, own in enumerate((first, second)))


def link_of(daemon):
    (peer,) = (peer for peer in daemon.status()["peers"] if peer["state"] == "up")
    return peer


def rails_of(daemon):
    return sorted((rail["device"], rail["peer_device"]) for rail in link_of(daemon)["rails"])


def packets(daemon, device, direction="rcvd"):
    path = f"/sys/class/infiniband/{device}/ports/1/hw_counters/{direction}_pkts"
    return int(daemon.host.read(path))


@contextlib.contextmanager
def changed(host, change, undo):
    host.run(change)
    try:
        yield
    finally:
        host.run(undo)


def port_down(host, cable="eth1"):
    return changed(host, f"ip link set {cable} down", f"ip link set {cable} up")


def silenced(sender, receiver, cable):
    """Loses what `sender` sends on the cable, and raises no event."""
    neighbour = "{} dev {}".format(*receiver.host.cables[cable])
    misdirect = f"ip neighbour replace {neighbour} lladdr 02:00:00:00:ff:ff"
    return changed(sender.host, misdirect, f"ip neighbour del {neighbour}")


def wait_for_both_rails(a, b):
    a.ctl("ping", b.address)
    eventually(lambda: rails_of(a) == rails_of(b) == [("rxe0", "rxe0"), ("rxe1", "rxe1")])


class Flow:
    """One region on each side, used for transfer after transfer from `a` to `b`."""

    def __init__(self, a, b, size=512 * KIB):
        self.a, self.b, self.step = a, b, 0
        self.producer, self.reader = a.client(), b.client()
        self.source = self.producer.alloc(size, kind="memfd")
        self.target = self.reader.alloc(size, kind="memfd")

    def publish(self):
        self.source.fill(self.step)
        self.producer.publish("x", buffer=self.source, step=self.step, lend=True)

    def ask(self):
        self.step += 1
        return self.reader.start_receive(self.a, "x", self.step, self.target, step=self.step)

    def move(self):
        receive = self.ask()
        self.publish()
        receive.wait()
        self.a.wait_for(tensors=0, parked_requests=0)

    @contextlib.contextmanager
    def half_moved(self):
        """After `move`, with SHORT_QUEUES. The transfer must succeed once the block is over."""
        receive = self.ask()
        self.a.wait_for(parked_requests=1)
        sent = self.a.counters()["rdma_sent_bytes"]
        with self.b.frozen():
            self.publish()
            assert 0 < self.a.counters()["rdma_sent_bytes"] - sent < self.source.size
            yield
        receive.wait()
