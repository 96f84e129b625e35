"""Real `vllm serve` processes, driven over HTTP."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import requests

PATIENCE = 600
TOKENS = 12
CONNECTOR = [
    "--kv-transfer-config",
    '{"kv_connector": "TensordConnector", "kv_connector_module_path": "tensord.vllm", '
    '"kv_role": "kv_both", "kv_connector_extra_config": {"kv_lease_duration": 3600}}',
]
WEIGHTS = ["--worker-extension-cls", "tensord.vllm.Weights"]


def loading(**source):
    return ["--load-format", "tensord", "--model-loader-extra-config", json.dumps(source)]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.1)


class Server:
    def __init__(self, folder, daemon, log, *flags, tp=1, layout="kv-first"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self._log = f"http://127.0.0.1:{port}", log
        self.http = requests.Session()
        self.http.trust_env = False  # no proxy
        self.http.headers["Connection"] = "close"  # the server hangs up after an error
        command = [Path(sys.executable).with_name("vllm"), "serve", folder, *flags]
        command += f"--host 127.0.0.1 --port {port} --tensor-parallel-size {tp}".split()
        command += "--served-model-name tiny --dtype float32 --enforce-eager --swap-space 0".split()
        command += "--skip-tokenizer-init --max-num-seqs 4 --enable-prompt-tokens-details".split()
        settings = {"TENSORD_SOCKET": daemon.socket, "CACHE_LAYOUT": layout}
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command,
                env=os.environ | settings | {"VLLM_SERVER_DEV_MODE": "1"},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def log(self):
        return re.sub(r"\x1b\[[0-9;]*m\(.*?\)\x1b\[0;0m ", "", self._log.read_text())

    def wait_until_ready(self):
        def is_ready():
            if self._process.poll() is not None:
                pytest.fail(f"the server has exited:\n{self.log()[-8000:]}")
            with contextlib.suppress(requests.ConnectionError):
                return self.http.get(f"{self.url}/health", timeout=PATIENCE).ok

        wait_until(is_ready, "the server")

    def kill(self):
        """All its processes but the one that then cleans up /dev/shm."""
        if self._process.poll() is None:
            server = psutil.Process(self._process.pid)
            for process in server, *server.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if "resource_tracker" not in " ".join(process.cmdline()):
                        process.kill()
            self._process.wait()

    def post(self, path, body, **options):
        return self.http.post(self.url + path, json=body, timeout=PATIENCE, **options)

    def send(self, prompt, params=None, tokens=TOKENS, stream=False):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, "kv_transfer_params": params, "stream": stream}
        return self.post("/v1/completions", body, stream=stream)

    def complete(self, prompt, params=None):
        """Returns the tokens, and how many of the prompt's it did not compute."""
        answer = checked(self.send(prompt, params))
        details = answer["usage"].get("prompt_tokens_details") or {}
        return answer["choices"][0]["token_ids"], details.get("cached_tokens", 0)

    def prefill(self, prompt):
        """With the parameters that a router for NIXL sends."""
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        params |= dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host"])
        return checked(self.send(prompt, params | {"remote_port": None}, 1))["kv_transfer_params"]

    def update(self, **options):
        return self.post("/collective_rpc", {"method": "receive_weights", "kwargs": options})

    def metric(self, name):
        text = self.http.get(f"{self.url}/metrics", timeout=PATIENCE).text
        return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)[1])

    def blocks_in_use(self):
        text = self.http.get(f"{self.url}/metrics", timeout=PATIENCE).text
        blocks = int(re.search(r'num_gpu_blocks="(\d+)"', text)[1])
        return round(self.metric("kv_cache_usage_perc") * (blocks - 1))  # one is the null block


def checked(response):
    assert response.ok, response.text
    return response.json()
