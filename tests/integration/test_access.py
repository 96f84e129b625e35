"""Who reaches which tensor, between real users."""

import signal

import pytest
from harness import fails
from harness.checks import eventually
from harness.scenes import parked, transfer

pytestmark = pytest.mark.root

# Every Debian system has these users and this group.
OWNER, FRIEND, STRANGER, USERS = 1, 2, 3, 100
NAMELESS = 61234
OPEN = {"daemon.socket_mode": "0666"}
GRANTS = "[namespace team]\nusers = daemon, bin\ngroups = users\n[namespace public]\nusers = *\n"


@pytest.fixture
def hosts(cluster):
    return cluster.pair(OPEN, config=GRANTS)


def test_by_default_a_user_reaches_only_its_own_tensors(hosts):
    a = hosts[0]
    owner = a.client(user=OWNER)
    assert owner.welcome.user == "daemon"
    reference = owner.publish("x", keep=True).reference
    owner.publish("x", seed=2, space="daemon/job", keep=True)
    for daemon in hosts:
        for other in (daemon.client(user=FRIEND), daemon.client()):
            with fails("NOT_FOUND", "never published"):
                other.receive(a, "x", no_wait=True)
            for space, mode in (("daemon", "read"), ("daemon", "stat"), ("daemon/job", "decline")):
                with fails("PERMISSION_DENIED", space):
                    other.receive(a, "x", space=space, mode=mode)
            with fails("PERMISSION_DENIED"):
                other.receive(None, reference=reference)
        same = daemon.client(user=OWNER)
        same.receive(a, "x", seed=1)
        same.receive(a, "x", seed=2, space="daemon/job")


def test_a_namespace_is_granted_to_users_and_groups(hosts):
    a = hosts[0]
    owner = a.client(user=OWNER)
    for space in ("team", "public"):
        owner.publish("x", space=space, keep=True)
    for space in ("ungranted", "daemons", "bin", "team/inner"):
        with fails("PERMISSION_DENIED", space):
            owner.publish("x", space=space)
    for daemon in hosts:
        members = [{"user": FRIEND}, {"user": STRANGER, "groups": [7, USERS]}]
        for member in [*members, {"user": NAMELESS, "group": USERS}]:
            daemon.client(**member).receive(a, "x", seed=1, space="team")
        stranger = daemon.client(user=STRANGER)
        with fails("PERMISSION_DENIED", "team"):
            stranger.receive(a, "x", space="team")
        stranger.receive(a, "x", seed=1, space="public")


def test_a_user_cannot_drop_fail_replace_or_map_anothers_tensor(local):
    daemon = local.daemon(OPEN, config=GRANTS)
    owner, friend = (daemon.client(user=user, space="team") for user in (OWNER, FRIEND))
    owner.publish("x", seed=1)
    for attempt in (friend.remove, friend.fail, lambda x: friend.receive(daemon, x, mode="map")):
        with fails("PERMISSION_DENIED"):
            attempt("x")
    with fails("ALREADY_EXISTS"):
        friend.publish("x", seed=2)
    assert friend.remove("", prefix=True) == 0
    friend.publish("x", step=1, keep_last=1)
    friend.fail("", prefix=True)
    friend.receive(daemon, "x", seed=1)


def test_a_user_sees_no_names_or_reports_of_another(local):
    a, b = local.pair(OPEN)
    owner, reader = a.client(user=OWNER), b.client(user=OWNER)
    owner.publish("secret tensor")
    owner.fail("secret failure")
    with fails("INTERNAL"):
        reader.receive(a, "secret failure")
    a.wait_for(parked_requests=0)
    parked(a, reader, "secret wait")
    for daemon, own in ((a, owner), (b, reader)):
        stranger = daemon.client(user=STRANGER)
        for topic in ("failures", "waits"):
            assert "secret" in str(own.query(topic))
        for topic in ("failures", "waits", "list", "status"):
            assert "secret" not in str(stranger.query(topic))
        with fails("NOT_FOUND") as failure:
            stranger.receive(a, "secret tensoR", no_wait=True)
        assert "did you mean" not in str(failure.value)


def test_users_without_a_name_work_and_stay_apart(hosts):
    transfer(*hosts, user=NAMELESS)
    hosts[0].client(user=NAMELESS).publish("x")
    with fails("NOT_FOUND"):
        hosts[1].client(user=NAMELESS + 1).receive(hosts[0], "x", no_wait=True)


@pytest.mark.parametrize("hidden", ["client", "daemon"])
def test_another_pid_namespace_works_and_a_death_there_is_noticed(local, hidden):
    unshare = ("unshare", "--pid", "--kill-child")
    daemon = local.daemon(wrapper=unshare if hidden == "daemon" else ())
    producer = daemon.client(wrapper=unshare if hidden == "client" else ())
    reader = daemon.client()
    producer.publish("x")
    producer.promise("later")
    reader.receive(daemon, "x", seed=1)
    producer.fork()
    producer.kill()
    with fails("ABORTED", "promise"):
        reader.receive(daemon, "later")
    if hidden == "daemon":
        daemon.kill()  # unshare does not pass SIGTERM on


def test_the_sockets_mode_and_group_admit_users(local):
    private, shared = local.daemon(), local.daemon({"daemon.socket_group": "users"})
    for daemon in (private, shared):
        with fails("PERMISSION_DENIED|UNAVAILABLE", daemon.socket):
            daemon.client(user=OWNER)
    transfer(shared, shared, user=OWNER, groups=[USERS])


def test_traces_and_waits_across_hosts_show_a_user_only_its_own(local):
    a, b = local.pair(OPEN)
    recorders, paths = [], {}
    for user in OWNER, STRANGER:
        folder = local.hosts[0].scratch()
        local.hosts[0].run(["chown", user, folder])
        paths[user] = f"{folder}/trace.json"
        transfer(a, b, "warm", user=user)
        flags = ["--peers", "--duration", "10m", "-o", paths[user]]
        recorders.append(b.start_ctl("trace", *flags, user=user))
        eventually(lambda: b"recording" in recorders[-1].stderr)
    reader = b.client(user=OWNER)
    transfer(a, b, "private", user=OWNER)
    reader.start_receive(a, "awaited")
    a.wait_for(parked_requests=1)
    for recorder in recorders:
        recorder.send_signal(signal.SIGINT)
        assert recorder.finish().returncode == 0
    for user, may_see in (OWNER, True), (STRANGER, False):
        assert (b"private" in local.hosts[0].read(paths[user])) == may_see
        assert ("awaited" in b.ctl("waits", "--peers", "--json", user=user).stdout) == may_see
