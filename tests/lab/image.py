"""What a guest boots from: Debian's kernel, unpacked into a cache, and a small initial disk."""

import fcntl
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

MODULES = (
    "virtio_pci virtio_console virtio_net 9pnet_virtio 9p overlay "
    "crc32_generic rdma_rxe rdma_ucm macvlan sch_netem sch_prio cls_u32"
).split()
FROM_ETC = "alternatives ld.so.cache libibverbs.d nsswitch.conf os-release login.defs".split()
HOSTS = "127.0.0.1 localhost\n192.0.2.1 node1\n192.0.2.2 node2\n"


def output_of(*argv, **options):
    path = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    return subprocess.check_output(argv, text=True, env={**os.environ, **path}, **options)


def unpack_kernel(work, destination):
    depends = output_of("apt-cache", "depends", "linux-image-amd64")
    package = re.search(r"linux-image-(\d\S+)", depends)
    if not package:
        raise RuntimeError("apt knows no linux-image-amd64: run `apt-get update`")
    version = package[1]
    output_of("apt-get", "-qq", "-oAPT::Sandbox::User=root", "download", package[0], cwd=work)
    output_of("dpkg-deb", "--extract", next(work.glob("*.deb")), work)
    output_of("depmod", "--basedir", work, version)
    plan = output_of("modprobe", "-d", work, "-S", version, "--show-depends", "--all", *MODULES)
    kept = work / "kept"
    (kept / "modules").mkdir(parents=True)
    for position, module in enumerate(dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.M))):
        shutil.copy(module, kept / "modules" / f"{position:02}-{Path(module).name}")
    shutil.copy(work / "boot" / f"vmlinuz-{version}", kept / "vmlinuz")
    kept.rename(destination)


def cached_kernel():
    """Returns a folder with vmlinuz, and modules/ named in the order they must be loaded."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensord-lab"
    cache.mkdir(parents=True, exist_ok=True)
    kernel = cache / f"kernel-{zlib.crc32(' '.join(MODULES).encode()):08x}"
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not kernel.exists():
            with tempfile.TemporaryDirectory(dir=cache) as work:
                unpack_kernel(Path(work), kernel)
    return kernel


def pack_initrd(kernel, folder, mounts):
    """`mounts` has a line "TAG KIND PATH" for each folder that init.sh is to mount."""
    tree = folder / "initrd.d"
    shutil.copytree(kernel / "modules", tree / "modules")
    (tree / "etc").mkdir()
    shutil.copy("/bin/busybox", tree)
    shutil.copy(Path(__file__).with_name("init.sh"), tree / "init")
    shutil.copy(Path(__file__).with_name("agent.py"), tree)
    present = [path for name in FROM_ETC if (path := Path("/etc", name)).exists()]
    output_of("cp", "-a", *present, tree / "etc")
    for name in ("passwd", "group"):
        shutil.copy(f"/usr/share/base-passwd/{name}.master", tree / "etc" / name)
    (tree / "etc" / "hosts").write_text(HOSTS)
    (tree / "mounts").write_text("".join(f"{line}\n" for line in mounts))
    output_of("chmod", "-R", "a+rX", tree)
    names = output_of("find", ".", cwd=tree)
    initrd = folder / "initrd"
    output_of("cpio", "--quiet", "-oHnewc", "-R0:0", "-O", initrd, input=names, cwd=tree)
    return initrd
