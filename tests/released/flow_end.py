"""One end of a stream, a broadcast or a gather, in the released Python API.

Usage: flow_end.py SOCKET ROLE [ARGUMENT]...
"""

import sys

import numpy as np
import tensord
from flow_model import MODEL

TIMEOUT = 60
WINDOW = 1 << 20
SHARDS = np.arange(48, dtype="i2").reshape(2, 4, 6)


def assert_is_model(got):
    assert list(got) == list(MODEL)
    assert all(np.array_equal(got[key], MODEL[key]) for key in MODEL)


def write_stream(td, readers):
    td.publish_stream("model", MODEL, 3, window=WINDOW, readers=int(readers), timeout=TIMEOUT)


def read_stream(td, peer):
    assert_is_model(dict(td.receive_stream(peer, "model", 3, timeout=TIMEOUT)))


def write_broken_stream(td):
    def items():
        yield "layer0", MODEL["layer0"]
        sys.stdin.readline()
        raise ValueError("the disk is gone")

    try:
        td.publish_stream("model", items(), 3, window=WINDOW, timeout=TIMEOUT)
    except ValueError:
        print("raised")


def read_broken_stream(td, peer):
    try:
        dict(td.receive_stream(peer, "model", 3, timeout=TIMEOUT))
    except tensord.Error as error:
        print(error.status, error.message)


def leave_stream(td, peer):
    stream = td.receive_stream(peer, "model", 3, timeout=TIMEOUT)
    next(stream)
    stream.close()
    sys.stdin.readline()  # the release tells the producer only while its client stays open


def publish_model(td, readers):
    print(td.publish("model", MODEL, readers=int(readers)))


def read_broadcast(td, reference, *hosts):
    options = {"hosts": hosts, "patience": TIMEOUT, "timeout": 10 * TIMEOUT}
    assert_is_model(td.receive_broadcast(tensord.Ref(reference), **options))


def publish_shard(td, rank):
    td.publish("shards", SHARDS[int(rank)], keep=True)


def gather_shards(td, *peers):
    got = td.gather(peers, "shards", dim=0, index=np.s_[2:7, 1:3], timeout=TIMEOUT)
    assert np.array_equal(got, SHARDS.reshape(8, 6)[2:7, 1:3])


if __name__ == "__main__":
    with tensord.connect(sys.argv[1], framework="numpy") as client:
        globals()[sys.argv[2]](client, *sys.argv[3:])
