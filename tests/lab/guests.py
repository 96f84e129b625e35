"""Two QEMU guests, node1 and node2, each with rxe0 on 192.0.2.N and rxe1 on 198.51.100.N.

Their cables are socket pairs, so no packet reaches a real network. They see /usr, the checkout and
any other `borrowed` folder at the same paths as here, as those were when first read; what they
write there stays in their own memory.
"""

import contextlib
import socket
import subprocess
import tempfile
from pathlib import Path

from lab import image
from lab.machine import Machine

CHECKOUT = Path(__file__).resolve().parents[2]
BOOT_SECONDS = 300


def escaped(path):
    return str(path).replace(",", ",,")


class Lab(contextlib.ExitStack):
    """Inside `with`, `guests` holds two Machines, and `shared` is a folder all three can write."""

    def __init__(self, systemd=False, memory_mib=2048, borrowed=(), shared=None, guest=Machine):
        super().__init__()
        self.init = "systemd" if systemd else "agent"
        self.memory_mib = memory_mib
        self.borrowed = {Path("/usr"), CHECKOUT, *(Path(path).resolve() for path in borrowed)}
        self.shared = shared and Path(shared).resolve()
        self.guest_type = guest
        self.guests = []

    def __enter__(self):
        try:
            self.boot()
        except BaseException:
            self.close()
            raise
        return self

    def boot(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tensord-lab-")))
        self.shared = self.shared or self.folder / "shared"
        self.shared.mkdir(parents=True, exist_ok=True)
        kernel = image.cached_kernel()
        folders = [(path, "borrowed") for path in sorted(self.borrowed)] + [(self.shared, "shared")]
        mounts = [f"folder{i} {kind} {path}" for i, (path, kind) in enumerate(folders)]
        common = ["-kernel", kernel / "vmlinuz"]
        common += ["-initrd", image.pack_initrd(kernel, self.folder, mounts)]
        for i, (path, kind) in enumerate(folders):
            access = "on" if kind == "borrowed" else "off"
            source = f"local,path={escaped(path)},security_model=none,multidevs=remap"
            common += ["-virtfs", f"{source},mount_tag=folder{i},readonly={access}"]

        cables = [socket.socketpair() for _ in range(2)]
        for node, plugs in enumerate(zip(*cables, strict=True), 1):
            self.guests.append(self.start_guest(node, plugs, common))
        for node, guest in enumerate(self.guests, 1):
            try:
                guest.await_agent(BOOT_SECONDS)
            except (EOFError, TimeoutError):
                raise RuntimeError(f"{guest.name} did not boot:\n{self.console(node)}") from None

    def start_guest(self, node, plugs, common):
        ours, theirs = socket.socketpair()
        self.enter_context(ours)
        parameters = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check"
        argv = [
            *"setpriv --pdeathsig KILL qemu-system-x86_64 -accel tcg -cpu max".split(),
            *f"-m {self.memory_mib} -nodefaults -no-reboot -display none -serial stdio".split(),
            *("-append", f"{parameters} LAB_NODE={node} LAB_INIT={self.init}"),
            *("-chardev", f"socket,id=agent,fd={theirs.fileno()}"),
            *"-device virtio-serial-pci -device virtserialport,chardev=agent".split(),
            *common,
        ]
        for rail, plug in enumerate(plugs):
            argv += ["-netdev", f"socket,id=rail{rail},fd={plug.fileno()}", "-device"]
            argv += [f"virtio-net-pci,netdev=rail{rail},mac=02:00:00:00:0{rail}:0{node},romfile="]
        with open(self.folder / f"console{node}", "wb") as console:
            emulator = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=[end.fileno() for end in (theirs, *plugs)],
            )
        self.callback(emulator.wait)
        self.callback(emulator.kill)
        for end in (theirs, *plugs):
            end.close()
        return self.guest_type(f"node{node}", ours.makefile("rb"), ours.makefile("wb"))

    def console(self, node):
        return (self.folder / f"console{node}").read_text(errors="replace")[-6000:]
