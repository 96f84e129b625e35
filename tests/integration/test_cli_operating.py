"""tensorctl on a shared host, as docs/sharing.md shows it."""

import json
import pwd

import numpy as np
import pytest
from cli_helpers import SAMPLE, assert_refused, get_array, listed, put_array, succeeded
from harness import KIB, MIB, eventually, fails
from harness.scenes import parked

ANN, BOB = "bin", "daemon"  # users that every host has
UIDS = {name: pwd.getpwnam(name).pw_uid for name in (ANN, BOB)}


def columns(text, *names):
    """Chosen columns of a table whose cells have at least two spaces between them."""
    titles, *rows = ([cell.strip() for cell in line.split("  ") if cell] for line in text)
    return sorted(tuple(row[titles.index(name)] for name in names) for row in rows)


def section(text, heading):
    lines = text.partition(f"{heading}:\n")[2].splitlines()
    return lines[: next(i for i, line in enumerate(lines) if not line.startswith(" "))]


@pytest.fixture
def shared(local):
    """A daemon on which the jobs of two users have left tensors behind."""
    daemon = local.daemon({"daemon.socket_mode": "0666"})
    for user, space, name, size in [
        (ANN, None, "ckpt/a", MIB),
        (ANN, f"{ANN}/job17", "ckpt/b", 2 * MIB),
        (ANN, f"{ANN}/job17", "kv", KIB),
        (BOB, None, "ckpt/a", 4 * KIB),
    ]:
        daemon.client(user=UIDS[user], space=space).publish(name, size)
    daemon.close_clients()
    return daemon


@pytest.mark.root
def test_root_finds_who_holds_the_memory(shared):
    status = shared.ctl("status").stdout
    users = columns(section(status, "Users"), "USER", "TENSORS")
    assert {(ANN, "3"), (BOB, "1")} <= set(users)
    spaces = [(ANN, ANN, "1"), (f"{ANN}/job17", ANN, "2"), (BOB, BOB, "1")]
    for table in section(status, "Namespaces"), shared.ctl("namespaces").stdout.splitlines():
        assert columns(table, "NAMESPACE", "USER", "TENSORS") == spaces
    everything = shared.ctl("ls", "--all", "ckpt/").stdout.splitlines()
    assert columns(everything, "NAMESPACE", "NAME") == [
        (ANN, "ckpt/a"),
        (f"{ANN}/job17", "ckpt/b"),
        (BOB, "ckpt/a"),
    ]
    result = shared.ctl("get", "local", "ckpt/a", "--namespace", ANN, "-o", "-", check=False)
    assert_refused(result, 1, "PERMISSION_DENIED", report=True)


@pytest.mark.root
def test_a_user_sees_and_clears_only_their_own(shared):
    assert shared.ctl_json("namespaces", user=UIDS[ANN])["namespaces"] == [
        {"namespace": ANN, "user": ANN, "tensors": 1, "bytes": MIB},
        {"namespace": f"{ANN}/job17", "user": ANN, "tensors": 2, "bytes": 2 * MIB + KIB},
    ]
    for command in ["status"], ["ls", "--all"]:
        assert "job17" not in shared.ctl(*command, user=UIDS[BOB]).stdout
    for command in ["clear", "--user", ANN], ["drain"], ["drain", "--cancel"], ["upgrade"]:
        assert_refused(shared.ctl(*command, user=UIDS[BOB], check=False), 1, "PERMISSION_DENIED")
    assert shared.ctl("clear", "--user", ANN, user=UIDS[ANN]).stdout == "removed 3\n"
    assert listed(shared, "--all") == [("ckpt/a", 0)]


@pytest.mark.root
def test_an_epilog_frees_a_users_memory(shared):
    assert shared.ctl_json("clear", "--user", ANN, "ckpt/") == {"removed": 2}
    assert shared.ctl_json("clear", "--user", UIDS[ANN]) == {"removed": 1}
    assert [row["user"] for row in shared.ctl_json("ls", "--all")["tensors"]] == [BOB]

    def holders():
        return [user["user"] for user in shared.ctl_json("status")["users"] if user["memory_bytes"]]

    eventually(lambda: holders() == [BOB])
    assert_refused(shared.ctl("clear", "--user", "no such user", check=False), 1, "no such user")


def test_a_namespaces_name_stays_text(local):
    daemon = local.daemon()
    client = daemon.client()
    client.publish("x", space=f"{client.welcome.user}/a\x9b2J\u202e")
    for command in ["status"], ["namespaces"], ["ls", "--all"], ["drain", "--timeout", "1ms"]:
        for flags in [], ["--json"]:
            shown = daemon.ctl(*command, *flags, check=False).stdout
            assert "2J" in shown and "\x9b" not in shown and "\u202e" not in shown


def test_a_drain_serves_what_is_there_and_then_returns(local):
    a, b = local.pair()
    put_array(a, "x", SAMPLE)
    late = a.ctl("drain", "--timeout", "50ms", check=False)
    assert_refused(late, 1, "DEADLINE_EXCEEDED", "tensors left: 1")
    assert columns(late.stdout.splitlines()[1:], "TENSORS") == [("1",)]
    assert "Draining" in a.ctl("status").stdout
    with fails("UNAVAILABLE", "drain"):
        a.client().publish("y")

    drain = a.start_ctl("drain", "--timeout", "10m", "--json")
    assert np.array_equal(get_array(b, a.address, "x"), SAMPLE)
    done = {"draining": True, "tensors": 0, "bytes": 0, "namespaces": []}
    assert json.loads(succeeded(drain).stdout) == done
    assert a.ctl("drain", "--cancel").stdout == "publishes are accepted\n"
    a.client().publish("y")


def test_a_drain_that_is_cancelled_is_no_success(local):
    daemon = local.daemon()
    put_array(daemon, "x", SAMPLE)
    drain = daemon.start_ctl("drain", "--timeout", "10m")
    eventually(lambda: daemon.status()["draining"])
    daemon.ctl("drain", "--cancel")
    assert_refused(drain.finish(), 1, "ABORTED", "cancelled")


def test_an_upgrade_keeps_the_table_or_says_why_not(local):
    a, b = local.pair()
    reference = put_array(a, "x", SAMPLE)
    waiting = parked(a, b.client(), "later", seed=1)
    assert "tensors kept: 1;" in a.ctl("upgrade").stdout
    assert set(a.ctl_json("upgrade")) >= {"from", "to", "program", "tensors", "pause_s"}

    a.host.write(a.config_path, "[limits]\nmemory = lots\n")
    assert_refused(a.ctl("upgrade", check=False), 1, "lots")
    assert np.array_equal(get_array(b, reference), SAMPLE)
    a.client().publish("later", 4 * KIB, seed=1)
    waiting.wait()


def test_a_get_waits_for_a_peer_that_starts_late(local, tmp_path):
    a, b = local.pair({"timeouts.peer": "2s"})
    a.stop()
    source = [a.address, "x", "-o", tmp_path / "x.npy"]
    assert_refused(
        b.ctl("get", *source, check=False), 1, "UNAVAILABLE", "--wait-for-peer", report=True
    )
    reader = b.start_ctl("get", *source, "--wait-for-peer", "--priority", "low", "--timeout", "10m")
    b.wait_for(receives=1)
    put_array(a.start(), "x", SAMPLE)
    succeeded(reader)
    assert np.array_equal(np.load(tmp_path / "x.npy"), SAMPLE)
