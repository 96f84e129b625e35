"""The strict adapter of tests/lab/strict, which is preloaded in the lab's guests."""

PROFILES = ("connectx-ib", "connectx-roce", "broadcom")
LIBRARY = "/run/libstrict.so"  # where every user can read it


def strict_adapter(hosts, profile, one_to_one=False, dead_rails=(), slow_neighbours=False):
    """The environment of a program that is to see eight adapters of that profile.

    With `one_to_one` it sees the guest's own devices, by their names. Nothing passes over
    `dead_rails`. With `slow_neighbours`, each first look-up of a RoCE neighbour times out.
    """
    for host in hosts:
        if LIBRARY not in host.copies:
            host.run(["install", "-m755", host.program("libstrict.so"), LIBRARY])
            host.copies[LIBRARY] = LIBRARY
    return {
        "LD_PRELOAD": LIBRARY,
        "STRICT_PROFILE": profile,
        "STRICT_ONE_TO_ONE": "1" if one_to_one else "",
        "STRICT_DEAD_RAILS": ",".join(map(str, dead_rails)),
        "STRICT_SLOW_NEIGHBOURS": "1" if slow_neighbours else "",
    }
