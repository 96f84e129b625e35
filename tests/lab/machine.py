"""A host that runs agent.py: this machine, a guest, or one at the end of ssh."""

import contextlib
import itertools
import os
import signal
import subprocess
import threading
from concurrent.futures import Future

from lab.agent import Wire, in_background

# Only a hang takes this long, even in a guest on a busy machine.
PATIENCE = float(os.environ.get("TENSORD_TEST_PATIENCE", 120))


class Process:
    """A running command. `stdout` and `stderr` hold the bytes it has written so far."""

    def __init__(self, machine, number, argv):
        self.machine, self.number, self.argv = machine, number, argv
        self.pid = None
        self.returncode = None
        self.stdout, self.stderr = bytearray(), bytearray()
        self.drained = False
        self.changed = threading.Condition()

    def note(self, message, data):
        with self.changed:
            if message["kind"] == "exited":
                self.returncode = message["status"]
            elif message["kind"] == "drained":
                self.drained = True
            else:
                getattr(self, message["kind"]).extend(data)
            self.changed.notify_all()

    def wait_for(self, condition, what, timeout=PATIENCE):
        with self.changed:
            self.changed.wait_for(lambda: condition() or self.drained, timeout)
            if result := condition():
                return result
            state = "ended" if self.drained else f"still ran after {timeout} s"
            raise (EOFError if self.drained else TimeoutError)(
                f"waiting for {what}: {self.argv} {state}, status {self.returncode}\n"
                + self.stderr[-8000:].decode(errors="replace")
            )

    def write(self, data):
        if data:
            self.machine.wire.send("stdin", self.number, data)

    def close_stdin(self):
        self.machine.wire.send("stdin", self.number)

    def readline(self, timeout=PATIENCE):
        """Takes the next line out of `stdout`."""
        with self.changed:
            end = self.wait_for(lambda: self.stdout.find(b"\n") + 1, "a line", timeout)
            line = self.stdout[:end].decode(errors="replace")
            del self.stdout[:end]
            return line

    def send_signal(self, number):
        self.machine.wire.send("signal", self.number, signal=int(number))

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self.wait()

    def kill_group(self):
        """Also kills what the command has forked."""
        self.machine.wire.send("kill_group", self.number)
        self.finish()

    def wait(self, timeout=PATIENCE):
        self.wait_for(lambda: self.returncode is not None, "its exit", timeout)
        return self.returncode

    def finish(self, timeout=PATIENCE, text=True):
        """Waits for the exit and all output, and returns a CompletedProcess."""
        self.wait_for(lambda: self.drained, "its end", timeout)
        stdout = self.stdout.decode(errors="replace") if text else bytes(self.stdout)
        stderr = self.stderr.decode(errors="replace")
        return subprocess.CompletedProcess(self.argv, self.returncode, stdout, stderr)


class Machine:
    """Any thread may call. `await_agent` comes first."""

    def __init__(self, name, reader, writer):
        self.name = name
        self.wire = Wire(reader, writer)
        self.numbers = itertools.count(1)
        self.greeting = Future()
        self.answers = {0: self.greeting}
        self.processes = {}
        in_background(self.listen)

    def await_agent(self, timeout=PATIENCE):
        """Returns the agent's pid."""
        return self.greeting.result(timeout)[0]["pid"]

    def listen(self):
        with contextlib.suppress(ConnectionError):
            for message, data in self.wire:
                number = message["number"]
                if message["kind"] == "answer":
                    self.answers.pop(number).set_result((message, data))
                    continue
                self.processes[number].note(message, data)
                if message["kind"] == "drained":
                    del self.processes[number]
        for answer in list(self.answers.values()):
            answer.set_exception(EOFError(f"{self.name} is gone"))
        for process in list(self.processes.values()):
            process.note({"kind": "drained"}, b"")

    def ask(self, kind, data=b"", number=None, **fields):
        number = number or next(self.numbers)
        answer = self.answers[number] = Future()
        self.wire.send(kind, number, data, **fields)
        message, data = answer.result(PATIENCE)
        if "error" in message:
            raise OSError(*message["error"])
        return message, data

    def spawn(self, argv, env=None, cwd=None, user=None, group=None, groups=()):
        """`env` adds to the host's environment; None removes. `user` and groups are numbers."""
        argv = [str(argument) for argument in argv]
        options = {"argv": argv, "env": env or {}, "cwd": cwd and str(cwd)}
        if user is not None:
            group = user if group is None else group
            options.update(user=user, group=group, extra_groups=list(groups))
        number = next(self.numbers)
        process = self.processes[number] = Process(self, number, argv)
        process.pid = self.ask("spawn", number=number, options=options)[0]["pid"]
        return process

    def run(self, argv, input=b"", check=True, text=True, timeout=PATIENCE, **options):
        """Runs a list of arguments, or a string with bash, and returns a CompletedProcess."""
        process = self.spawn(["bash", "-ec", argv] if isinstance(argv, str) else argv, **options)
        process.write(input)
        process.close_stdin()
        try:
            result = process.finish(timeout, text)
        except TimeoutError:
            process.kill_group()
            raise
        if check and result.returncode != 0:
            raise AssertionError(f"{self.name}: {argv} gave {result.returncode}:\n{result.stderr}")
        return result

    def read(self, path):
        return self.ask("read", path=str(path))[1]

    def write(self, path, data, mode=0o644):
        data = data.encode() if isinstance(data, str) else data
        self.ask("write", data, path=str(path), mode=mode)
        return str(path)

    def listdir(self, path):
        return self.ask("listdir", path=str(path))[0]["names"]

    def mkdir(self, path, mode=0o755):
        self.ask("mkdir", path=str(path), mode=mode)
        return str(path)
