"""Moves a tensor between two private daemons, and prints what a test needs to know, as JSON."""

import json
import subprocess
from pathlib import Path

import numpy as np
import tensord

sent = np.arange(1 << 20, dtype="f4")
with tensord.connect() as writer, tensord.private_daemon() as other, other.connect() as reader:
    writer.publish("activations", sent)
    port = writer.address.rpartition(":")[2]  # nothing resolves this host's name here
    assert (reader.receive(f"127.0.0.1:{port}", "activations") == sent).all()
    status = subprocess.check_output(["tensorctl", "--socket", other.socket, "status", "--json"])
    mappings = Path(f"/proc/{other.pid}/maps").read_text().split()
libraries = sorted({word for word in mappings if ".so" in word})
print(json.dumps({"status": json.loads(status), "libraries": libraries}))
