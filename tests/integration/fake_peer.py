"""A peer that has the key and speaks proto/hello.proto itself, and so can break its rules."""

import hmac
import os
import select
import struct
import subprocess

from harness.client import WAIT
from harness.raw import framed, messages

KEY = bytes.fromhex("5a" * 32)
LOWEST_BOOT, HIGHEST_BOOT = 1, (1 << 64) - 1
FRAME = struct.Struct("<BBBxIIQ")
MESSAGES, CONTENT = 1, 2
DUPLICATE = 2


def control(**fields):
    return messages("hello")["pb.Control"](**fields)


class Connection:
    """Python's ssl module has no pre-shared keys, so OpenSSL's own client carries the bytes."""

    def __init__(self, daemon):
        identity = hmac.digest(KEY, b"tensord key name", "sha256")[:8].hex()
        self.process = subprocess.Popen(
            ["openssl", "s_client", "-quiet", "-tls1_3", "-ciphersuites", "TLS_AES_128_GCM_SHA256"]
            + ["-psk", KEY.hex(), "-psk_identity", identity, "-connect", daemon.address],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    def write(self, data):
        self.process.stdin.write(data)

    def read(self, size):
        data = b""
        while len(data) < size:
            assert select.select([self.process.stdout], [], [], WAIT)[0], "the daemon is silent"
            part = os.read(self.process.stdout.fileno(), size - len(data))
            assert part, "the daemon hung up"
            data += part
        return data

    def say(self, **fields):
        self.write(framed(control(**fields).SerializeToString()))

    def hear(self, kind):
        message = control()
        message.ParseFromString(self.read(*struct.unpack("<I", self.read(4))))
        assert message.WhichOneof("kind") == kind, message
        return getattr(message, kind)

    def close(self):
        with self.process:
            self.process.kill()


class FakePeer:
    def __init__(self, daemon, **hello):
        self.daemon = daemon
        self.hello = {"version": 1, "oldest_version": 1, "features": 7, "boot": HIGHEST_BOOT}
        self.hello |= {"name": b"fake", "address": b"127.0.0.1:1", "transport": "TCP"}
        self.hello |= {"encrypt": True, "streams": 1, **hello}
        self.connections = []

    def connect(self):
        self.connections.append(Connection(self.daemon))
        return self.connections[-1]

    def greet(self):
        connection = self.connect()
        connection.say(hello=self.hello)
        return connection

    def agree(self):
        """Returns the control connection and the daemon's Accept."""
        connection = self.greet()
        connection.hear("hello")
        connection.say(accept={"session": 1, "link": 1})
        return connection, connection.hear("accept")

    def join(self, link, lane=0):
        connection = self.connect()
        connection.say(join={"boot": self.hello["boot"], "link": link, "lane": lane})
        return connection

    def link(self):
        """Returns the control connection and the ordered lane."""
        connection, accept = self.agree()
        lane = self.join(accept.link)
        lane.hear("join")
        return connection, lane

    def close(self):
        while self.connections:
            self.connections.pop().close()
