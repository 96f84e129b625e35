"""torch.distributed.pipelining in processes of their own, on hosts that have no daemon."""

import os
import socket
import subprocess
import sys

import pytest
import stages
import torch
from torch import nn
from torch_jobs import PATIENCE, marked_line

# Hides the places where a client looks for the user's daemon and the system's.
HIDE = "for f in /run /tmp/tensord-0; do [ ! -d $f ] || mount -t tmpfs none $f || exit; done"
PYTHON = ["unshare", "--map-root-user", "--mount", "sh", "-c", HIDE + '; exec "$@"', "-"]
PYTHON += ["env", "-u", "TENSORD_SOCKET", "-u", "XDG_RUNTIME_DIR", sys.executable]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_stages(count, *arguments):
    """Each rank's exit status and stderr."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": str(count)}
    command, ranks = [*PYTHON, stages.__file__, *arguments], []
    try:
        for rank in range(count):
            variables = os.environ | job | {"RANK": str(rank)}
            ranks.append(
                subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True)
            )
        errors = [rank.communicate(timeout=PATIENCE)[1] for rank in ranks]
        return [rank.returncode for rank in ranks], errors
    finally:
        for rank in ranks:
            rank.kill()


def check_gradients(folder, count):
    blocks, inputs, targets = stages.problem(count)
    model, expected = nn.Sequential(*blocks), []
    for x, target in zip(inputs, targets):
        loss = nn.functional.mse_loss(model(x), target)
        expected.append(torch.autograd.grad(loss, list(model.parameters())))
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(count)]
    got = [[each for rank in step for each in rank] for step in zip(*ranks)]
    torch.testing.assert_close(got, expected)
    with pytest.raises(AssertionError):  # the control: the other step's are not close
        torch.testing.assert_close(got[0], expected[1])


def test_1f1b_gives_the_gradients_of_one_process(tmp_path):
    statuses, errors = run_stages(2, "tensord", tmp_path)
    assert statuses == [0, 0], errors
    assert "transfer failed" not in "".join(errors)
    check_gradients(tmp_path, 2)


@pytest.mark.slow
def test_four_stages_under_torchrun(tmp_path):
    torchrun = [*PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=4"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run([*torchrun, stages.__file__, "tensord", tmp_path], check=True, timeout=PATIENCE)
    check_gradients(tmp_path, 4)


@pytest.mark.parametrize(
    "backend, failing, busy",
    [
        ("tensord", 0, None),
        ("gloo", 0, None),
        pytest.param("tensord", 1, None, marks=pytest.mark.slow),
        pytest.param("tensord", 0, 1, marks=pytest.mark.slow),
    ],
)
def test_an_exception_in_one_stage_shows_in_the_other(tmp_path, backend, failing, busy):
    """Gloo is the control: it says only that a connection has closed."""
    statuses, errors = run_stages(2, backend, tmp_path, str(failing), str(busy))
    assert 0 not in statuses and "this block has broken" in errors[failing]
    raised = errors[1 - failing].partition("DistBackendError: ")[2]
    blame = f"rank {failing}", "this block has broken", marked_line("breaks", stages.__file__)
    if backend == "tensord":
        assert all(each in raised for each in blame), errors[1 - failing]
    else:
        assert not any(each in errors[1 - failing] for each in blame[1:])
