"""Holds sockets and memfds for harness/gpu.py, on a host that may be one of the lab's guests.

Each line of input is a JSON list: a function's name and its arguments. The answer is its result.
"""

import fcntl
import json
import os
import random
import select
import socket
import sys
import zlib

sockets = {}


def connect(path):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    sockets[connection.fileno()] = connection
    return connection.fileno()


def send(number, data, descriptors):
    data = bytes.fromhex(data)
    sent = socket.send_fds(sockets[number], [data], descriptors) if descriptors else 0
    sockets[number].sendall(data[sent:])


def frame(number, timeout):
    """None if there is none in time."""
    connection = sockets[number]
    if not select.select([connection], [], [], timeout)[0]:
        return None
    size = int.from_bytes(connection.recv(4, socket.MSG_WAITALL), "little")
    assert size, "the daemon has hung up"
    return connection.recv(size, socket.MSG_WAITALL).hex()


def memfd(size, seed):
    descriptor = os.memfd_create("raw", os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    if seed is not None:
        os.pwrite(descriptor, random.Random(seed).randbytes(size), 0)
    return descriptor


def selected(descriptor, ranges):
    return b"".join(
        os.pread(descriptor, length, offset + stride * index)
        for offset, length, stride, count, indexes in ranges
        for index in indexes or range(max(count, 1))
    )


def copy(source, ranges, target):
    return os.pwrite(target, selected(source, ranges), 0)


def checksum(descriptor, ranges):
    return zlib.crc32(selected(descriptor, ranges))


def write(descriptor, data):
    os.pwrite(descriptor, bytes.fromhex(data), 0)


def close(numbers):
    for number in numbers:
        os.close(sockets.pop(number).detach() if number in sockets else number)


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), flush=True)
