"""The daemon as a process: its command line, signals, and what it tells systemd."""

import json
import os
import re
import signal
import socket
import subprocess
import time

import pytest
from harness import MIB, eventually, fails
from harness.scenes import transfer
from operating import KEY, OTHER_KEY, failed_checks, reload, stuck_on


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--chekc"], "unknown option --chekc"),
        (["--config"], "no value after --config"),
        (["tensord.ini"], "a file is named with --config"),
        (["--config", "/missing.ini"], "/missing.ini: No such file"),
        (["--config", "/"], "Is a directory"),
        (["--config", "/dev/zero"], "larger than 4 MiB"),
        (["--set", "tcp.encrypt=\n\x1b[2Jx\ny"], r"\x1b[2Jx\ny"),
        (["--set", "daemon.socket=/" + "s" * 200], "the limit is 107"),
    ],
)
def test_bad_usage_gets_one_line(host, arguments, cause):
    result = host.run([host.program("tensord"), "--check", *arguments], check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr and result.stderr.count("\n") == 1


def test_check_prints_the_settings_and_starts_nothing(local):
    daemon = local.daemon(config="[Limits]\r\n  Memory = '64 GiB' # plenty\r\n", start=False)
    before = daemon.host.listdir(daemon.folder)
    result = daemon.host.run([*daemon.argv(), "--check"])
    assert "\nmemory = 64G\n" in result.stdout and "\ntransport = tcp\n" in result.stdout
    assert result.stderr == "" and daemon.host.listdir(daemon.folder) == before


@pytest.mark.parametrize("flaw", ["chmod 644 {}", "rm {}", "echo secret >{}"])
def test_a_bad_key_stops_the_start_and_is_a_warning_of_check(local, flaw):
    daemon = local.daemon(start=False)
    daemon.host.run(flaw.format(daemon.key_path))
    for extra, code in (([], 2), (["--check"], 0)):
        result = daemon.host.run([*daemon.argv(), *extra], check=False)
        assert result.returncode == code
        assert daemon.key_path in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize("key", ["daemon.listen", "daemon.metrics"])
def test_a_port_in_use_is_named(local, daemon, key):
    second = local.daemon({key: daemon.address}, start=False)
    result = second.host.run(second.argv(), check=False)
    assert result.returncode == 1
    assert daemon.address in result.stderr and result.stderr.count("\n") == 1


def test_it_starts_with_nothing_but_a_home(host):
    home = host.mkdir(f"{host.scratch()}/home", 0o700)
    env = {"HOME": home, "XDG_RUNTIME_DIR": home, "TENSORD_SOCKET": None}
    argv = [host.program("tensord"), "--set", "daemon.listen=127.0.0.1:0"]
    process = host.spawn(["prlimit", "--nofile=100:", "--memlock=0:", *argv], env=env)
    process.wait_for(lambda: b"ready" in process.stderr, "the ready line")
    status = json.loads(host.tensorctl("status", "--json", env=env).stdout)
    assert f"socket {home}/tensord/tensord.sock, address {status['address']}" in str(process.stderr)
    assert host.listdir(f"{home}/.config/tensord") == ["cluster.key"]
    limits = host.read(f"/proc/{process.pid}/limits").decode()
    for resource in ("open files", "locked memory"):
        assert re.search(rf"Max {resource} +(\w+) +\1 ", limits), limits
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0
    assert host.listdir(f"{home}/tensord").count("tensord.sock") == 0


def test_reload_applies_peers_and_limits_and_drops_no_transfer(cluster):
    a, b = cluster.pair()
    producer, reader = a.client(), b.client()
    parked = reader.start_receive(a, "parked", seed=2)
    producer.publish("moving", 8 * MIB, seed=3)
    moving = reader.start_receive(a, "moving", seed=3)
    reload(a, "[limits]\ntensors = 2\n")
    reload(b, f"[peers]\nfriend = {a.address}\n")
    moving.wait()
    producer.publish("parked", seed=2)
    parked.wait()
    producer.publish("named", seed=4)
    reader.receive("friend", "named", seed=4)
    with fails("RESOURCE_EXHAUSTED", "limits.tensors"):
        for step in range(3):
            producer.publish("many", step=step)
    assert b.counters()["links_lost"] == 0


def test_a_bad_reload_changes_nothing(local):
    daemon = local.daemon(config="[limits]\nclients = 50\n")
    logged = reload(daemon, "[limits]\nclients = 60\nmemroy = 1G\n")
    assert "old settings stay in force" in logged
    assert "tensord.ini:3" in logged and "did you mean memory" in logged
    assert daemon.key_path in reload(daemon, "[limits]\nclients = 70\n", key="broken")
    assert daemon.status()["limits"]["clients"]["limit"] == 50

    logged = reload(daemon, "[limits]\nclients = 80\n[daemon]\nworkers = 1\n", KEY)
    assert "daemon.workers keeps its old value" in logged
    assert daemon.status()["limits"]["clients"]["limit"] == 80


def test_drop_ins_outrank_the_file_in_the_order_of_their_names(local, host):
    daemon = local.daemon(config="[limits]\nclients = 50\nregions = 60\n", start=False)
    folder = host.mkdir(f"{daemon.config_path}.d")
    host.write(f"{folder}/20-site.ini", "[limits]\nclients = 52\n[peers]\nsecond = 192.0.2.2\n")
    host.write(f"{folder}/10-base.ini", "[limits]\nclients = 51\n[peers]\nfirst = 192.0.2.1\n")
    host.write(f"{folder}/15-old.ini", "[peers]\nSECOND = 192.0.2.9\n")
    for name in "30-site.ini~", ".#30-site.ini", "30-site.ini.dpkg-old", "30-site.conf":
        host.write(f"{folder}/{name}", "[limits]\nclients = 99\n")

    def limits():
        return [daemon.status()["limits"][key]["limit"] for key in ("clients", "regions")]

    assert {peer["name"] for peer in daemon.start().status()["peers"]} == {"first", "second"}
    assert limits() == [52, 60]
    daemon.wait_for_log("30-site.conf is ignored")
    assert daemon.log.count("is ignored") == 1

    host.write(f"{folder}/40-late.ini", "[limits]\n\nregoins = 61\n")
    assert f"{folder}/40-late.ini:3" in reload(daemon)
    host.run(f"cd {folder}; rm 20-site.ini; sed -i s/regoins/regions/ 40-late.ini")
    reload(daemon)
    assert limits() == [51, 61]


def test_a_setting_of_a_transport_that_is_off_says_so(local):
    daemon = local.daemon({"rdma.device": "mlx5_0"})
    daemon.wait_for_log("rdma.device is ignored with transport = tcp")


@pytest.mark.root  # to trace the daemon
def test_a_reload_that_cannot_read_its_file_stalls_nobody(local):
    daemon = local.daemon()
    with stuck_on(daemon, daemon.config_path) as tracer:
        daemon.signal(signal.SIGHUP)
        eventually(lambda: b"openat(" in tracer.stderr)
        transfer(daemon, daemon)
        assert "reloaded" not in daemon.log
    daemon.wait_for_log("reloaded the settings")


def test_reload_applies_the_level_and_form_of_the_log(local):
    daemon = local.daemon(config="[daemon]\nlog_level = error\n")
    logged = reload(daemon, "[daemon]\nlog_level = info\nlog_format = json\n")
    assert json.loads(logged.splitlines()[-1])["message"] == "reloaded the settings"
    assert "ready" not in daemon.log


@pytest.mark.root
def test_reload_grants_and_withdraws_access(local):
    daemon = local.daemon({"daemon.socket_mode": "0666"})
    client = daemon.client(user=65534)
    reload(daemon, "[namespace team]\nusers = nobody\n")
    client.publish("x", space="team")
    reload(daemon, "")
    with fails("PERMISSION_DENIED"):
        client.publish("y", space="team")


def test_keys_rotate_by_reload(local):
    a, b = local.pair()
    a.client().publish("x", seed=1, keep=True)
    reader = b.client()
    for keys in (KEY + OTHER_KEY, OTHER_KEY + KEY, OTHER_KEY):
        for daemon in (a, b):
            reader.receive(a, "x", seed=1)
            assert "reloaded" in reload(daemon, key=keys)
    assert b.counters()["links_lost"] == 0
    local.daemon(key=OTHER_KEY).client().receive(a, "x", seed=1)
    with fails("UNAUTHENTICATED"):
        local.daemon(key=KEY).client().receive(a, "x")


def stop_with_a_read_unconfirmed(cluster, drain):
    a, b = cluster.pair({"timeouts.drain": drain})
    a.client().publish("x", MIB, seed=1)
    held = b.client().receive(a, "x", seed=1, confirm_later=True)
    a.signal(signal.SIGTERM)
    eventually(lambda: not a.answers() if a.process.returncode is None else True)
    return a, held


def test_stop_waits_for_a_transfer(cluster):
    a, held = stop_with_a_read_unconfirmed(cluster, "10m")
    assert a.process.returncode is None
    held.finish()
    a.running = False
    assert a.process.finish().returncode == 0
    assert "unread" not in a.log


@pytest.mark.parametrize("drain", ["100ms", "10m"])
def test_the_wait_ends_at_its_limit_or_at_a_second_signal(local, drain):
    a, _ = stop_with_a_read_unconfirmed(local, drain)
    if drain == "10m":
        a.signal(signal.SIGTERM)
    a.running = False
    assert a.process.finish().returncode == 0


def test_a_restart_is_explained_to_everyone(local):
    a, b = local.pair()
    producer, reader = a.client(process="producer"), b.client()
    lent = producer.publish("left", buffer=producer.alloc(MIB, seed=1), lend=True, step=7)
    producer.publish("weights", MIB, seed=3, keep=True)
    reader.receive(a, "weights", seed=3)
    a.stop()
    assert re.search(r'left unread: "left" step 7 .* from producer', a.log)
    assert 'left kept: "weights"' in a.log and "2 unread or kept tensors (2 MiB)" in a.log
    assert lent.released() == "stopped"

    a.start()
    producer.publish("left", seed=2, step=7)
    with fails("NOT_FOUND|ABORTED|FAILED_PRECONDITION", "restart"):
        reader.receive(None, reference=lent.reference)
    reader.receive(a, "left", seed=2, step=7)


def test_socket_activation_and_notifications(local):
    daemon = local.daemon(start=False)
    given, notify = f"{daemon.folder}/given", f"{daemon.folder}/notify"
    env = {**os.environ, "NOTIFY_SOCKET": notify, "WATCHDOG_USEC": "30000", "LISTEN_FDS": "1"}
    with (
        socket.socket(socket.AF_UNIX) as listener,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
    ):
        listener.bind(given)
        listener.listen()
        manager.bind(notify)
        manager.settimeout(60)

        def hear(text):
            deadline = time.monotonic() + 60
            while text not in manager.recv(4096).decode():
                assert time.monotonic() < deadline, text

        launcher = ["sh", "-c", 'LISTEN_PID=$$ exec "$@" 3<&0 </dev/null', "sh"]
        process = subprocess.Popen([*launcher, *daemon.argv()], stdin=listener, env=env)
        try:
            hear("READY=1")
            daemon.socket = given
            assert daemon.status()["socket"] == given
            daemon.client().publish("x")
            hear("WATCHDOG=1\nSTATUS=clients: 1, tensors: 1")
            process.send_signal(signal.SIGHUP)
            hear("RELOADING=1")
            hear("READY=1")
            os.chmod(given, 0o666)
            daemon.host.write(daemon.config_path, "[daemon]\nsocket_mode = 0600\n")
            process.send_signal(signal.SIGHUP)
            hear("READY=1")
            assert "set SocketMode=0600" in failed_checks(daemon)["settings"]
            process.terminate()
            hear("STOPPING=1")
            manager.close()
            assert process.wait(60) == 0
            assert os.path.exists(given), "the socket is systemd's to remove"
        finally:
            process.kill()
            process.wait()
