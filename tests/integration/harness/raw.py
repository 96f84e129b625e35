"""A client on this machine that speaks proto/local.proto itself, and so can break its rules."""

import fcntl
import functools
import os
import socket
import struct
import subprocess
import tempfile

from google.protobuf import descriptor_pb2, message_factory
from lab.guests import CHECKOUT

from harness.checks import WAIT, Failure
from harness.client import STATUSES

UINT8 = 4


@functools.cache
def messages(proto="local"):
    with tempfile.NamedTemporaryFile() as file:
        options = ["--include_imports", f"--descriptor_set_out={file.name}"]
        subprocess.run(["protoc-c", *options, f"proto/{proto}.proto"], cwd=CHECKOUT, check=True)
        files = descriptor_pb2.FileDescriptorSet.FromString(file.read()).file
    return message_factory.GetMessages(files)


def framed(body):
    return struct.pack("<I", len(body)) + body


def request(**fields):
    return framed(messages()["pb.Request"](**fields).SerializeToString())


def bytes_meta(size):
    return {"dtype": UINT8, "dims": [size], "bytes": size}


def memfd(size, seals=fcntl.F_SEAL_SHRINK):
    file = open(os.memfd_create("raw", os.MFD_ALLOW_SEALING), "r+b", buffering=0)
    file.truncate(size)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    return file


class RawClient:
    def __init__(self, daemon, greet=True):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(WAIT)
        self.socket.connect(daemon.socket)
        self.input = self.socket.makefile("rb")
        self.last_id = 0
        daemon.clients.append(self)
        if greet:
            self.call(greeting={"version": 1, "process": b"raw"})

    def send(self, data, files=()):
        sent = socket.send_fds(self.socket, [data], [f.fileno() for f in files]) if files else 0
        if data[sent:]:
            self.socket.sendall(data[sent:])

    def start(self, files=(), **fields):
        self.last_id += 1
        self.send(request(id=self.last_id, **fields), files)
        return self.last_id

    def event(self):
        """The next one, or None once the daemon has hung up."""
        try:
            header = self.input.read(4)
        except ConnectionResetError:
            return None
        if not header:
            return None
        return messages()["pb.Event"].FromString(self.input.read(struct.unpack("<I", header)[0]))

    def call(self, files=(), **fields):
        """Returns the answer. Raises Failure for a failed Done, or with HUNG_UP for none."""
        number = self.start(files, **fields)
        while event := self.event():
            if event.done.code:
                message = event.done.message.decode(errors="replace")
                raise Failure({"status": STATUSES[event.done.code], "message": message})
            if event.id == number and not event.HasField("released"):
                return event
        raise Failure({"status": "HUNG_UP"})

    def attach(self, file, region=1):
        return self.call([file], attach={"region": region})

    def await_hang_up(self):
        while self.event():
            continue

    def close(self):
        self.input.close()
        self.socket.close()
