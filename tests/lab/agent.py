"""Runs commands on its host for a Machine at the other end of standard input and output.

Each message, either way, is a line of JSON and then as many raw bytes as its "size" says. When the
input ends, whatever was started here is killed.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading


class Wire:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.lock = threading.Lock()

    def send(self, kind, number, data=b"", **fields):
        header = json.dumps({"kind": kind, "number": number, "size": len(data), **fields})
        with self.lock, contextlib.suppress(BrokenPipeError):  # the reading side notices the end
            self.writer.write(header.encode() + b"\n" + data)
            self.writer.flush()

    def __iter__(self):
        for line in self.reader:
            message = json.loads(line)
            yield message, self.reader.read(message["size"])


def in_background(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


class Child:
    def __init__(self, agent, number, argv, env, **options):
        self.agent, self.number = agent, number
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = {k: v for k, v in {**os.environ, **env}.items() if v is not None}
        self.process = subprocess.Popen(
            argv, env=environment, start_new_session=True, **pipes, **options
        )
        self.input = queue.SimpleQueue()

    def feed(self):
        with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
            while data := self.input.get():
                pipe.write(data)
                pipe.flush()

    def relay(self, stream):
        with getattr(self.process, stream) as pipe:
            while data := pipe.read1(1 << 16):
                self.agent.wire.send(stream, self.number, data)

    def supervise(self):
        in_background(self.feed)
        relays = [in_background(self.relay, stream) for stream in ("stdout", "stderr")]
        self.agent.wire.send("exited", self.number, status=self.process.wait())
        for relay in relays:  # a forked child may hold the pipes for longer
            relay.join()
        self.input.put(b"")
        del self.agent.children[self.number]
        self.agent.wire.send("drained", self.number)

    def kill_group(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


class Agent:
    def __init__(self, wire):
        self.wire = wire
        self.children = {}

    def spawn(self, number, message, _):
        child = self.children[number] = Child(self, number, **message["options"])
        self.wire.send("answer", number, pid=child.process.pid)
        in_background(child.supervise)

    def stdin(self, number, _, data):
        if child := self.children.get(number):
            child.input.put(data)

    def signal(self, number, message, _):
        if child := self.children.get(number):
            child.process.send_signal(message["signal"])

    def kill_group(self, number, *_):
        if child := self.children.get(number):
            child.kill_group()

    def read(self, number, message, _):
        with open(message["path"], "rb") as file:
            self.wire.send("answer", number, file.read())

    def write(self, number, message, data):
        with open(message["path"], "wb") as file:
            os.fchmod(file.fileno(), message["mode"])
            file.write(data)
        self.wire.send("answer", number)

    def listdir(self, number, message, _):
        self.wire.send("answer", number, names=os.listdir(message["path"]))

    def mkdir(self, number, message, _):
        os.mkdir(message["path"])
        os.chmod(message["path"], message["mode"])
        self.wire.send("answer", number)

    def serve(self):
        self.wire.send("answer", 0, pid=os.getpid())
        try:
            for message, data in self.wire:
                number = message["number"]
                try:
                    getattr(self, message["kind"])(number, message, data)
                except OSError as error:
                    self.wire.send("answer", number, error=[error.errno, str(error)])
        finally:
            for child in list(self.children.values()):
                child.kill_group()


if __name__ == "__main__":
    Agent(Wire(sys.stdin.buffer, sys.stdout.buffer)).serve()
    os._exit(0)  # threads may be blocked on the output
