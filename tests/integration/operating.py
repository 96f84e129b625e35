"""What an operator does to a daemon, for the tests of the service, links, doctor and metrics."""

import contextlib
import json
import signal

KEY, OTHER_KEY = "5a" * 32 + "\n", "c3" * 32 + "\n"


def reload(daemon, config=None, key=None):
    """Returns what it logged."""
    if config is not None:
        daemon.host.write(daemon.config_path, config)
    if key is not None:
        daemon.host.write(daemon.key_path, key, 0o600)
    since = len(daemon.log)
    daemon.signal(signal.SIGHUP)
    daemon.wait_for_log("(reloaded the settings|reload failed).*\n", since)
    return daemon.log[since:]


def failed_checks(daemon, *peer):
    """What doctor says of each check that fails: the detail, and then the remedy."""
    result = daemon.ctl("doctor", *peer, "--json", check=False)
    checks = [check for check in json.loads(result.stdout)["checks"] if not check["ok"]]
    assert result.returncode == (1 if checks else 0)
    assert all(check["remedy"] for check in checks)
    return {check["check"]: f"{check['detail']}\n{check['remedy']}" for check in checks}


@contextlib.contextmanager
def stuck_on(daemon, *paths):
    """Holds up any thread that opens one of these, as a dead server would. Yields the tracer."""
    only = [argument for path in paths for argument in ("-P", path)]
    tracer = daemon.trace("-f", *only, "-e", "trace=openat", "-e", "inject=openat:delay_enter=900s")
    try:
        yield tracer
    finally:
        tracer.kill()
