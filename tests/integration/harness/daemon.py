"""One tensord under test."""

import contextlib
import json
import re
import signal

from harness.checks import WAIT, Failure, assert_no_findings, eventually
from harness.client import Client


def setting_text(value):
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


class Daemon:
    """`settings` maps "section.key" to a value for --set, or to None to leave a default out.

    `config` is the text of a file, kept at `config_path`. `wrapper` goes before the program, and
    `options` are those of Machine.spawn.
    """

    def __init__(self, host, settings, config="", key=None, wrapper=(), env=None, **options):
        self.host, self.wrapper, self.options = host, wrapper, options
        self.folder = host.scratch()
        self.config_path = host.write(f"{self.folder}/tensord.ini", config)
        self.key_path = host.write(f"{self.folder}/cluster.key", key or "5a" * 32 + "\n", 0o600)
        if "user" in options:
            host.run(["chown", options["user"], self.key_path])
        self.env = {"HOME": self.folder, **(env or {})}
        self.settings = {
            "daemon.socket": f"{self.folder}/socket",
            "daemon.listen": f"{host.address}:0",
            "daemon.key_file": self.key_path,
            **settings,
        }
        self.socket, self.name = self.settings["daemon.socket"], self.settings["daemon.name"]
        self.process = self.address = None
        self.running = False
        self.earlier_log = ""
        self.clients = []

    def argv(self):
        program = self.host.program("tensord", self.options.get("user"))
        argv = [*self.wrapper, program, "--config", self.config_path]
        for key, value in self.settings.items():
            if value is not None:
                argv += ["--set", f"{key}={setting_text(value)}"]
        return argv

    def start(self):
        """Waits until it serves. After the first time, it listens on the same port."""
        self.earlier_log = self.log
        self.process = self.host.spawn(self.argv(), env=self.env, **self.options)
        self.running = True
        eventually(self.answers, timeout=2 * WAIT)
        if listen := self.settings["daemon.listen"]:
            port = self.address.rpartition(":")[2]
            self.settings["daemon.listen"] = re.sub(r":0$", f":{port}", listen)
        return self

    def answers(self):
        if self.process.returncode is not None:
            self.running = False
            raise RuntimeError(f"{self.name} did not start:\n{self.process.finish().stderr}")
        with contextlib.suppress(Failure), self.probe() as client:
            self.address = client.welcome.address
            return True
        return False

    @contextlib.contextmanager
    def probe(self):
        client = self.host.probe
        with client.lock:
            try:
                yield client.connect(self.socket, process="probe")
            finally:
                client.call("disconnect")

    @property
    def log(self):
        return self.earlier_log + (
            self.process.stderr.decode(errors="replace") if self.process else ""
        )

    def wait_for_log(self, expression, since=0):
        """Returns the first match in log[since:]."""
        search = re.compile(expression).search
        return self.process.wait_for(lambda: search(self.log, since), repr(expression), WAIT)

    def status(self):
        with self.probe() as client:
            return client.query("status")

    def counters(self):
        """Counters and gauges by name. The connection that asks is among the clients."""
        return self.status()["counters"]

    def wait_for(self, timeout=WAIT, **values):
        """Waits until counters have these values, as in wait_for(parked_requests=1)."""

        def reached():
            counters = self.counters()
            assert {name: counters[name] for name in values} == values, self.name
            return True

        eventually(reached, timeout)

    @contextlib.contextmanager
    def counting(self):
        """Yields a dict that, after the block, has how much each counter grew."""
        growth, before = {}, self.counters()
        yield growth
        after = self.counters()
        growth.update({k: after[k] - v for k, v in before.items() if isinstance(v, int)})

    def client(self, process=None, space=None, **options):
        """Options: user, group, groups, wrapper. It is closed when the test ends."""
        self.clients.append(client := Client(self.host, **options))
        return client.connect(self.socket, process=process, space=space)

    def ctl(self, *arguments, **options):
        """Runs tensorctl. Options: check (default True), input, text, user, env, cwd."""
        return self.host.tensorctl("--socket", self.socket, *arguments, **options)

    def start_ctl(self, *arguments, **options):
        """Starts tensorctl, and returns its process."""
        program = self.host.program("tensorctl", options.get("user"))
        return self.host.spawn([program, "--socket", self.socket, *arguments], **options)

    def ctl_json(self, *arguments, **options):
        return json.loads(self.ctl(*arguments, "--json", **options).stdout)

    def proc(self, name):
        return self.host.read(f"/proc/{self.process.pid}/{name}").decode()

    def descriptors(self):
        return len(self.host.listdir(f"/proc/{self.process.pid}/fd"))

    def memory(self, field="RssAnon"):
        return int(re.search(rf"{field}:\s*(\d+)", self.proc("status"))[1]) * 1024

    def cpu_seconds(self):
        threads = self.host.listdir(f"/proc/{self.process.pid}/task")
        return sum(int(self.proc(f"task/{t}/schedstat").split()[0]) for t in threads) / 1e9

    def trace(self, *options):
        """Starts strace on the daemon, and returns its process once it is attached."""
        tracer = self.host.spawn(["strace", *options, "-p", self.process.pid])
        eventually(lambda: b"attached" in tracer.stderr)
        return tracer

    def signal(self, number):
        self.process.send_signal(number)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        threads = f"/proc/{self.process.pid}/task"
        eventually(
            lambda: all(
                "\nState:\tT" in self.proc(f"task/{thread}/status")
                for thread in self.host.listdir(threads)
            )
        )

    def thaw(self):
        self.signal(signal.SIGCONT)

    @contextlib.contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    def assert_healthy(self):
        assert_no_findings(self.name, self.process.stderr)
        assert self.process.returncode is None, f"{self.name} died:\n{self.log[-4000:]}"

    def kill(self):
        self.running = False
        self.assert_healthy()
        self.process.kill_group()

    def stop(self):
        """SIGTERM must end it with status 0 and no finding."""
        self.running = False
        self.thaw()
        self.signal(signal.SIGTERM)
        try:
            status = self.process.wait()
        finally:
            self.process.kill_group()
        assert_no_findings(self.name, self.process.stderr)
        assert status == 0, f"{self.name} ended with {status}:\n{self.log[-4000:]}"

    def close_clients(self):
        with contextlib.ExitStack() as stack:
            while self.clients:
                stack.callback(self.clients.pop().close)

    def close(self):
        try:
            if self.running:
                self.thaw()
            self.close_clients()
        finally:
            if self.running:
                self.stop()
