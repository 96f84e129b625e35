"""Real servers take their weights from a trainer, from a checkpoint, and from each other."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tensord
import torch
from servers import PATIENCE, TOKENS, WEIGHTS, checked, loading
from tiny_llama import greedy, new_model, prompt

PROMPT = prompt(1, 40)


class Trainer:
    def __init__(self, daemons, folder):
        self.hosts, self._folder = [each.address for each in daemons], folder
        self._td = daemons[0].connect()
        self._ranks = [
            subprocess.Popen(
                [sys.executable, Path(__file__).with_name("trainer.py"), str(rank), folder],
                env=os.environ | {"TENSORD_SOCKET": daemon.socket},
                stdin=subprocess.PIPE,
                bufsize=0,
            )
            for rank, daemon in enumerate(daemons)
        ]

    def take_step(self):
        for rank in self._ranks:
            rank.stdin.write(b"\n")

    def tokens_at(self, step):
        """Those of one process, with weights that did not come through tensord."""
        self._td.stat(self.hosts, "policy", step, timeout=PATIENCE)
        model = new_model(0)
        model.load_state_dict(torch.load(self._folder / f"step-{step}-rank-0.pt"))
        return greedy(model, PROMPT, TOKENS)

    def stop(self):
        for rank in self._ranks:
            with rank:
                rank.kill()


@pytest.fixture
def trainer(start_daemon, tmp_path):
    with start_daemon() as first, start_daemon() as second:
        trainer = Trainer([first, second], tmp_path)
        yield trainer
        trainer.stop()


@pytest.fixture
def without_weights(llama, tmp_path):
    """A model's folder from which no server could load."""
    llama.model.config.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("size", "replica_size"), [(2, 1), pytest.param(1, 2, marks=pytest.mark.thorough)]
)
def test_trainer_engine_and_replica(
    serve, hosts, llama, trainer, without_weights, size, replica_size
):
    trainer.take_step()
    source = {"hosts": trainer.hosts, "name": "policy"}
    flags = loading(**source, offer="serving")
    engine = serve(hosts[0], *flags, *WEIGHTS, tp=size, folder=without_weights)
    engine.wait_until_ready()
    right = trainer.tokens_at(0)
    assert engine.complete(PROMPT) == (right, 0)

    model_bytes = 4 * llama.model.num_parameters()
    for step in 1, 2, 3:
        trainer.take_step()
        before, right = right, trainer.tokens_at(step)
        # The control: without the update, it has the old tokens and a warm prefix cache.
        assert engine.complete(PROMPT) == (before, 32) and before != right
        for rank in checked(engine.update(**source, step=step))["results"]:
            assert rank["step"] == step
            assert rank["saved_bytes"] > 0.2 * model_bytes / size
            assert rank["moved_bytes"] + rank["saved_bytes"] < 1.02 * model_bytes / size
        assert engine.complete(PROMPT) == (right, 0)

    assert not engine.update(**source, step=9, timeout=0.1).ok
    assert engine.complete(PROMPT)[0] == right

    trainer.stop()
    flags = loading(hosts=[hosts[0].address], name="serving")
    replica = serve(hosts[1], *flags, tp=replica_size, folder=without_weights)
    replica.wait_until_ready()
    assert replica.complete(PROMPT) == (right, 0)
    assert "loaded step 3 of 'serving'" in replica.log()


OFFLINE = """
import sys, vllm
folder, host, *prompt = sys.argv[1:]
source = {"hosts": [host], "name": "ckpt"}
llm = vllm.LLM(
    folder, load_format="tensord", model_loader_extra_config=source | {"step": 0},
    worker_extension_cls="tensord.vllm.Weights",
    dtype="float32", enforce_eager=True, swap_space=0, skip_tokenizer_init=True, max_num_seqs=4,
)
for step in 0, 1:
    if step:
        llm.collective_rpc("receive_weights", kwargs=source | {"step": step})
    (result,) = llm.generate(
        {"prompt_token_ids": list(map(int, prompt))},
        vllm.SamplingParams(max_tokens=12, temperature=0, ignore_eos=True),
    )
    print("tokens", list(result.outputs[0].token_ids))
"""


@pytest.mark.thorough
def test_a_published_checkpoint_and_the_offline_api(hosts, llama, without_weights):
    later = new_model(5)
    with hosts[2].connect() as td:
        td.publish("ckpt", tensord.File(llama.folder), keep=True)
        td.publish("ckpt", later.state_dict(), 1, keep=True)
    done = subprocess.run(
        [sys.executable, "-c", OFFLINE, without_weights, hosts[2].address, *map(str, PROMPT)],
        env=os.environ | {"TENSORD_SOCKET": hosts[0].socket, "CACHE_LAYOUT": "kv-first"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith("tokens")]
    right = [f"tokens {greedy(each, PROMPT, TOKENS)}" for each in (llama.model, later)]
    assert lines == right, done.stdout[-4000:] + done.stderr[-4000:]
