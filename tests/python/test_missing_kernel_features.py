"""Old kernels and sandboxes lack some calls. A seccomp filter refuses each in turn."""

import pytest

pytestmark = pytest.mark.debian

# The call, its errno, and the position and value of the argument that chooses the feature.
FEATURES = {
    "MADV_WIPEONFORK": ("madvise", "EINVAL", 2, 18),
    "MADV_POPULATE_WRITE": ("madvise", "EINVAL", 2, 23),
    "MADV_COLLAPSE": ("madvise", "EINVAL", 2, 25),
    "SO_PEERGROUPS": ("getsockopt", "ENOPROTOOPT", 2, 59),
    "F_SETPIPE_SZ": ("fcntl", "EPERM", 1, 1031),
    "pidfd_open": ("pidfd_open", "ENOSYS"),
    "pidfd_send_signal": ("pidfd_send_signal", "ENOSYS"),
    "vmsplice": ("vmsplice", "EPERM"),
}

# The daemons inherit the filter.
JOB = """
    import errno, seccomp, signal

    call, code, *argument = sys.argv[1:]
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    choice = [seccomp.Arg(int(argument[0]), seccomp.EQ, int(argument[1]))] if argument else []
    rules.add_rule(seccomp.ERRNO(getattr(errno, code)), call, *choice)
    rules.load()

    def status_of(action, *arguments, **options):
        try:
            action(*arguments, **options)
        except tensord.Error as error:
            return error.status

    settings = {"daemon.transport": "tcp", "tcp.encrypt": False, "daemon.log_level": "error"}
    first, second = (tensord.private_daemon(settings=settings) for _ in range(2))
    a, b = first.connect(framework="numpy"), second.connect(framework="numpy")
    x = a.empty((1024, 4096), "uint8")
    x[:] = np.random.default_rng(1).integers(256, size=x.shape)
    for name, sent in ("whole", x), ("scattered", x[::2]):
        for lend in False, True:
            a.publish(name, sent, step=lend, lend=lend)
            assert np.array_equal(b.receive(a.address, name, step=lend), sent)

    if not (child := os.fork()):
        if status_of(a.publish, "inherited", x) == "FAILED_PRECONDITION":
            with first.connect().producing("promised/"):
                os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert status_of(b.receive, a.address, "promised/x") == "ABORTED"

    waiting = a.receive_async("local", "never", out=x)
    os.kill(first.pid, signal.SIGKILL)
    print(status_of(waiting.result))
"""


@pytest.mark.parametrize("feature", FEATURES)
def test_transfers_forks_and_deaths_work_without(feature, script):
    job = script(JOB, *map(str, FEATURES[feature]))
    assert job.communicate(timeout=120)[0] == "UNAVAILABLE\n"
