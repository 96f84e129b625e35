"""The daemon on the eight rails that the strict adapter shows."""

import pytest
from harness import MIB, eventually
from harness.cluster import PATIENT
from harness.scenes import transfer
from harness.strict import strict_adapter

pytestmark = [pytest.mark.strict, pytest.mark.guests]


@pytest.fixture
def profile(pytestconfig):
    return pytestconfig.option.strict_adapter


def rails_of(daemon):
    (peer,) = daemon.status()["peers"]
    return peer["rails"]


def rail_numbers(daemon):
    return sorted({int(rail["device"][-1]) for rail in rails_of(daemon)})


def test_with_no_settings_all_eight_rails_are_used(lab, profile):
    a, b = lab.pair()
    transfer(a, b, size=2 * MIB)
    eventually(lambda: rail_numbers(a) == rail_numbers(b) == list(range(8)))
    for rail in rails_of(a):
        assert rail["device"] == rail["peer_device"]
        assert rail["address"].startswith("LID") == (profile == "connectx-ib")


def test_dead_rails_leave_the_others_in_use(lab, profile):
    broken = strict_adapter(lab.hosts, profile, dead_rails=(0, 5))
    a, b = lab.pair(env=broken)
    transfer(a, b, size=MIB)
    eventually(lambda: rail_numbers(a) == [1, 2, 3, 4, 6, 7])


def test_a_slow_neighbour_is_asked_again(lab):
    slow = strict_adapter(lab.hosts, "connectx-roce", slow_neighbours=True)
    a, b = lab.pair(env=slow)
    transfer(a, b, size=MIB)
    eventually(lambda: rail_numbers(a) == list(range(8)))


def topology(prefix, sockets):
    """hwloc's description of a host with these adapters on each socket, and a node on each."""

    def holding(kind, index, mask, inside=""):
        sets = (
            f'{whole}{of}set="{mask:#x}"' for whole in ("", "complete_") for of in ("cpu", "node")
        )
        return f'<object type="{kind}" os_index="{index}" {" ".join(sets)}>{inside}</object>'

    def socket(index, adapters):
        parts = [holding(kind, index, 1 << index) for kind in ("NUMANode", "PU")]
        parts += [f'<object type="OSDev" name="{prefix}{n}" osdev_type="3"/>' for n in adapters]
        return holding("Package", index, 1 << index, "".join(parts))

    machine = holding("Machine", 0, 3, "".join(socket(*each) for each in enumerate(sockets)))
    return f'<?xml version="1.0"?>\n<topology version="2.0">{machine}</topology>\n'


@pytest.mark.parametrize("on", [0, 1], ids=["at-the-source", "at-the-reader"])
def test_a_tensor_takes_the_rails_near_its_memory(lab, profile, on):
    """A guest's memory is all on node 0."""
    near, far = [2, 3, 6, 7], [0, 1, 4, 5]
    host = lab.hosts[on]
    text = topology("bnxt_re" if profile == "broadcom" else "mlx5_", [near, far])
    env = {"HWLOC_XMLFILE": host.write(f"{host.scratch()}/topology.xml", text)}
    a, b = (lab.daemon(PATIENT, n, env=env if n == on else {}) for n in (0, 1))
    b.ctl("ping", a.address)
    eventually(lambda: rail_numbers(a) == rail_numbers(b) == list(range(8)))
    transfer(a, b, size=8 * MIB)
    assert sorted(int(rail["device"][-1]) for rail in rails_of(a) if rail["sent_bytes"]) == near
