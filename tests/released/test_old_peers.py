"""What a new daemon does when its peer, or the installed program, is of the last release."""

from harness import MIB
from harness.scenes import parked
from operating import failed_checks


def test_status_and_doctor_know_an_old_peer(daemons):
    old, new = daemons["old"], daemons["new"]
    assert failed_checks(new, old.address) == failed_checks(old, new.address) == {}
    [peer] = new.status()["peers"]
    assert (peer["release"], peer["features"]) == ("0.1.0", ["trailers", "settle", "ping"])
    assert old.counters()["links_lost"] == 0


def test_a_tensor_above_the_arrival_limit_comes_whole_from_an_old_peer(local, old, new):
    source, reader = old.daemon(local), new.daemon(local, {"limits.arriving": MIB})
    source.client().publish("x", 8 * MIB, seed=1, readers=2)
    for is_low in False, True:
        reader.client().receive(source, "x", seed=1, low_priority=is_low)
    reader.wait_for(parts_requested=0, links_lost=0)


def test_an_old_peer_and_an_old_client_sit_out_an_upgrade(daemons):
    old, new = daemons["old"], daemons["new"]
    on_old = old.client()
    old_client = old.client().connect(new.socket)
    old_client.publish("kept", MIB, seed=1)
    from_new = parked(new, on_old, "x", seed=2, fail_fast=True)
    from_old = parked(old, old_client, "x", seed=3, fail_fast=True)
    new.ctl("upgrade")
    on_old.receive(new, "kept", seed=1)
    old_client.publish("x", seed=2)
    on_old.publish("x", seed=3)
    from_new.wait()
    from_old.wait()


def test_the_last_release_cannot_take_a_table_over(local, host, old, new):
    installed = host.scratch()
    programs = [new.build / name for name in ("tensord", "tensorctl", "driver")]
    host.run(["ln", "-s", *programs, installed])
    daemon = local.daemon(build=installed)
    daemon.client().publish("x", seed=1)
    host.run(["ln", "-sf", old.build / "tensord", installed])
    assert daemon.ctl("upgrade", check=False).returncode == 1
    daemon.client().receive(daemon, "x", seed=1)


def test_a_full_doctor_asks_for_a_newer_other_end_and_bench_does_not(daemons):
    old, new = daemons["old"], daemons["new"]
    servers = [daemon.start_ctl("bench", "--serve") for daemon in (old, new)]
    try:
        result = new.ctl("doctor", old.address, "--full", cwd=new.host.scratch(), check=False)
        for here, there in (old, new), (new, old):
            here.ctl("bench", there.address, "--size=4K", "--count=2")
    finally:
        for server in servers:
            server.kill()
    assert result.returncode == 1
    assert "UNIMPLEMENTED" in result.stdout and "upgrade tensorctl there" in result.stdout
