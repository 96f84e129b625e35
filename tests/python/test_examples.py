"""Each example checks its own result, and says so."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tensord
from support import CHECKOUT

EXAMPLES = CHECKOUT / "examples" / "python"
PACKAGE = Path(tensord.__file__).parent
PATIENCE = 2000
KV_BYTES = (6 + 3) * 4 * 2 * 512  # two requests' blocks, of keys and values in four layers


def run(*arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.conda
def test_weight_sync():
    output = run("weight_sync.py")
    synced = re.findall(r"step (\d): bit for bit on 2 workers, (\w+)", output)
    assert [step for step, _ in synced] == list("123423")
    assert len({digest for _, digest in synced}) == 6


@pytest.mark.debian
def test_rollouts():
    output = run("rollouts.py")
    counts = dict(re.findall(r"(\w+): (\d+) batches, none lost and none twice", output))
    assert (counts["brief"], counts["late"]) == ("12", "30") and int(counts["doomed"]) >= 10
    assert "a trainer dies holding batch 0" in output and "the best arm is 2" in output


def check_kv_handoff(output):
    came_back = dict(re.findall(r"prefill: (\w+): \d+ blocks came back, (\S+)", output))
    assert came_back == {
        "cancelled": "dropped",
        "declined": "declined",
        "long": "read",
        "short": "read",
    }
    assert "decode: cancelled: the user hung up" in output
    generated = re.findall(r"the same tokens as one process: \[(.*)\]", output)
    assert len(generated) == 2 and all(len(set(tokens.split(", "))) > 3 for tokens in generated)


def test_kv_handoff():
    check_kv_handoff(run("kv_handoff.py"))


def test_pipeline_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc_per_node=3", "--master_addr=127.0.0.1", f"--master_port={port}"]
    # On Python 3.11, PyTorch 1.13's torchrun cannot parse its own defaults for the first two.
    options += ["--redirects=1", "--tee=1", f"--log_dir={tmp_path}", "--monitor_interval=1"]
    output = run("-m", "torch.distributed.run", *options, "pipeline.py")
    assert "the same 12 losses as one process" in output
    told = output.partition("the last stage was told:")[2]
    assert re.search(r"(?s)in stage 1 .*in stage 0 .*top\(Stage\).layers.0\(Block\).mlp", told)
    source = (EXAMPLES / "model.py").read_text().splitlines()
    line = 1 + next(i for i, text in enumerate(source) if "self.down(" in text)
    assert f'model.py", line {line}, in forward' in told and "cannot be multiplied" in told


def test_checkpoint_fanout():
    output = run("checkpoint_fanout.py")
    assert "8 hosts give the same output as the original" in output
    assert 0.9 < float(re.search(r"the source sent (\S+) times", output)[1]) <= 2


@pytest.mark.conda
def test_checkpoints_agree_with_the_safetensors_library(a, b, torch, tmp_path):
    from safetensors.torch import load_file, save_file

    def tensorctl(*arguments):
        program = tensord.daemon.program("tensorctl")
        subprocess.run([program, "--socket", a.socket, *arguments], check=True)

    x = torch.arange(12.0).view(3, 4)
    state = {"b": x.bfloat16(), "f8": x.to(torch.float8_e4m3fn), "mask": x > 3, "s": x.sum()}
    save_file(state, tmp_path / "in.safetensors")
    tensorctl("put", "in", tmp_path / "in.safetensors")
    received = b.receive(a.address, "in", framework="torch")
    b.publish("out", received)
    tensorctl("get", b.address, "out", "-o", tmp_path / "out.safetensors")
    for got in received, load_file(tmp_path / "out.safetensors"):
        assert got.keys() == state.keys()
        for key, value in state.items():
            assert got[key].dtype == value.dtype and torch.equal(got[key].float(), value.float())


@pytest.mark.rdma
def test_kv_handoff_over_rdma():
    """Importing PyTorch in an emulated guest takes most of the time."""
    command = [CHECKOUT / "tests/lab/run", "--timeout=1800", "--borrow", PACKAGE.parent]
    output = run(*command, CHECKOUT / "tests/python/kv_over_rdma.sh", PACKAGE)
    check_kv_handoff(output)
    status = json.loads(re.search(r"\[2\] status: (.*)", output)[1])
    assert [peer["transport"] for peer in status["peers"]] == ["rdma"]
    counters = status["counters"]
    assert counters["rdma_received_bytes"] >= KV_BYTES
    assert counters["tcp_received_bytes"] == 0
