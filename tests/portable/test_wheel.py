"""The portable wheel, on a system that has only glibc 2.28, zlib and Python 3.10."""

import json
import os
import re
import subprocess
import time
import zipfile
from pathlib import Path

import pytest
import yaml

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
WHEEL, PYTHON, GLIBC, OLD_RDMA_CORE = (
    Path(os.environ[name]) for name in "TENSORD_WHEEL BARE_PYTHON OLD_GLIBC OLD_RDMA_CORE".split()
)
GLIBC_FILES = """ld-linux-x86-64.so.2 libc.so.6 libdl.so.2 libm.so.6 libnss_files.so.2
    libpthread.so.0 librt.so.1 libutil.so.1""".split()
NAMELESS = 54321
KEY = "ab" * 32 + "\n"


def bare_system(installed, *options, user=NAMELESS, writable=False):
    """The command that enters it. It has no shell, compiler, home, /etc or network."""
    command = [PYTHON / "bin/bwrap", "--unshare-all", "--die-with-parent", "--clearenv"]
    command += ["--uid", user, "--gid", user, "--cap-drop", "ALL", "--chdir", "/"]
    command += ["--setenv", "PATH", f"{installed}/bin", "--setenv", "HOME", "/nonexistent"]
    command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for name in GLIBC_FILES:
        command += ["--ro-bind", GLIBC / "lib64" / name, f"/lib64/{name}"]
    command += ["--ro-bind", PYTHON / "lib/libz.so.1", "/lib64/libz.so.1"]
    for path in PYTHON, WHEEL, HERE:
        command += ["--ro-bind", path, path]
    command += ["--bind" if writable else "--ro-bind", installed, installed]
    return [str(word) for word in (*command, *options, "--remount-ro", "/")]


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    inside = bare_system(folder, writable=True)
    environment = ["venv", "--without-pip", "--system-site-packages", folder]
    run(*inside, PYTHON / "bin/python", "-m", *environment)
    run(*inside, "python", "-m", "pip", "install", "--no-index", "--no-cache-dir", WHEEL)
    return folder


@pytest.fixture(scope="module")
def job(installed):
    inside = bare_system(installed, "--setenv", "TENSORD_KEY", os.urandom(32).hex())
    return json.loads(run(*inside, "tensord-run", "python", HERE / "job.py").stdout)


def test_every_library_has_its_licence_and_two_are_left_to_the_host():
    with zipfile.ZipFile(WHEEL) as wheel:
        names = wheel.namelist()
        libraries = [name for name in names if re.match(r"tensord\.libs/.", name)]
        assert not any(b"/wheel-tools" in wheel.read(name) for name in libraries)
    bundled = {re.match(r"tensord\.libs/lib([a-z]+)", name)[1] for name in libraries}
    assert bundled >= {"crypto", "event", "jansson", "protobuf", "ssl", "xxhash", "zip", "zstd"}
    assert not bundled & {"ibverbs", "systemd"}
    licensed = " ".join(name for name in names if ".dist-info/licenses/" in name)
    for package in "inih jansson libevent libzip openssl protobuf-c xxhash zstd".split():
        assert f"/licenses/{package}" in licensed


def test_a_nameless_user_moves_a_tensor_on_the_old_loader(installed, job):
    assert job["status"]["counters"]["tcp_received_bytes"] == 4 << 20
    from_system = {path for path in job["libraries"] if not path.startswith(str(installed))}
    assert "/lib64/libc.so.6" in from_system
    assert from_system <= {f"/lib64/{name}" for name in (*GLIBC_FILES, "libz.so.1")}
    version = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    assert run(*bare_system(installed), "python", "-c", version).stdout == "glibc 2.28\n"


def test_without_libibverbs_the_daemon_says_why_it_uses_tcp(job):
    [peer] = job["status"]["peers"]
    assert peer["transport"] == "tcp"
    assert "libibverbs.so.1" in json.dumps(peer)


def test_without_libsystemd_only_a_passed_socket_is_refused(installed):
    inside = bare_system(installed, "--setenv", "NOTIFY_SOCKET", "/tmp/notify")
    assert "needs libsystemd" in run(*inside, "tensord-run", "tensorctl", "status").stderr
    refused = run(*bare_system(installed, "--setenv", "LISTEN_FDS", "1"), "tensord", check=False)
    assert refused.returncode == 2 and "needs libsystemd" in refused.stderr


def test_upstream_inih_reads_long_lines_whole(installed, tmp_path):
    devices = [f"mlx5_{number}" for number in range(2000)]
    names = ["n" * size for size in (*range(180, 200), 255)]
    lines = [";" + " " * 300 + "not a setting", "[daemon]", 'name = "a ;b"', "[rdma]"]
    lines += ["device = " + ", ".join(devices), "[peers]", *(f"{name} = host" for name in names)]
    settings = tmp_path / "tensord.ini"
    settings.write_text("\n".join(lines))
    inside = bare_system(installed, "--ro-bind", settings, settings)
    shown = run(*inside, "tensord", "--check", "--config", settings).stdout
    assert re.findall(r"mlx5_\d+", shown) == devices
    assert sorted(re.findall(r"^(n+) = host", shown, re.MULTILINE)) == names
    assert "a ;b" in shown


def mounted_secret(folder, mode, read_only=True):
    """As the kubelet lays a Secret out. The key comes on standard input."""
    options = ["--tmpfs", folder, "--perms", f"{mode:04o}", "--file", "0"]
    options += [f"{folder}/..data/cluster.key"]
    options += ["--symlink", "..data/cluster.key", f"{folder}/cluster.key"]
    return options + (["--remount-ro", folder] if read_only else [])


@pytest.mark.parametrize(
    "mode, read_only, advice",
    [(0o440, True, None), (0o644, True, "defaultMode"), (0o440, False, "chmod 600")],
)
def test_a_secret_may_be_read_by_the_pods_group_only(installed, mode, read_only, advice):
    inside = bare_system(installed, *mounted_secret("/secret", mode, read_only))
    job = ["tensord-run", "--set", "daemon.key_file=/secret/cluster.key", "tensorctl", "status"]
    done = run(*inside, *job, input=KEY, check=not advice)
    assert not advice or (done.returncode != 0 and advice in done.stderr)


def test_the_daemonsets_command_starts_and_passes_its_probe(installed, tmp_path):
    manifest = yaml.safe_load((CHECKOUT / "containers/daemonset.yaml").read_text())
    pod = manifest["spec"]["template"]["spec"]
    [container] = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    assert mounts.keys() == volumes.keys()
    key = mounted_secret(mounts["key"], volumes["key"]["secret"]["defaultMode"])
    shared = ["--bind", tmp_path, mounts["socket"], "--remount-ro", "/tmp"]
    user = container["securityContext"]["runAsUser"]
    command = [*bare_system(installed, *shared, *key, user=user), *container["command"]]
    probe = container["readinessProbe"]["exec"]["command"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as daemon:
        try:
            daemon.stdin.write(KEY)
            daemon.stdin.close()
            deadline = time.monotonic() + 120
            while run(*bare_system(installed, *shared, user=user), *probe, check=False).returncode:
                assert daemon.poll() is None and time.monotonic() < deadline
            assert (tmp_path / "tensord.sock").stat().st_mode & 0o777 == 0o666
        finally:
            daemon.kill()


def test_the_recipes_name_this_version():
    for recipe in (CHECKOUT / "containers").iterdir():
        named = re.findall(r"tensord(?::|==)([\d.]+)", recipe.read_text())
        assert set(named) == {WHEEL.name.split("-")[1]}, recipe


def test_a_tensor_crosses_by_rdma_between_a_new_and_an_old_libibverbs(installed):
    borrowed = [f"--borrow={folder}" for folder in (installed, PYTHON, OLD_RDMA_CORE)]
    script = [HERE / "wheel_over_rdma.sh", installed, OLD_RDMA_CORE]
    output = run(CHECKOUT / "tests/lab/run", "--timeout=1500", *borrowed, *script).stdout
    for node, libraries in (1, "/usr/lib"), (2, OLD_RDMA_CORE):
        assert f"[{node}] library: {libraries}/" in output
        counters = json.loads(re.search(rf"\[{node}\] status: (.*)", output)[1])["counters"]
        assert (counters["rdma_received_bytes"], counters["tcp_received_bytes"]) == (4 << 20, 0)
