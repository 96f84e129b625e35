"""A checkpoint moves between Ray actors. Ray places and restarts them; tensord moves the bytes.

First the actors pass a reference through Ray. Then they return tensors as usual, with tensord as
Ray's tensor transport. On a cluster, every node runs a daemon and the actors are the same.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # loopback only; Ray reads it on import

import ray
import tensord
import tensord.ray
import torch
from model import Transformer, random_tokens
from safetensors.torch import load_file, save_file

REPLICAS = 2

tensord.ray.register()


@ray.remote(num_cpus=0)
class Loader:
    def __init__(self, path: Path) -> None:
        self.state = load_file(path)
        self.td = tensord.connect()

    def publish(self) -> tensord.Ref:
        return self.td.publish("checkpoint", self.state, keep=True)

    @ray.method(tensor_transport="tensord")
    def weights(self) -> Any:
        return self.state


@ray.remote(num_cpus=0, max_restarts=1, max_task_retries=-1, enable_tensor_transport=True)
class Replica:
    def __init__(self, ref: tensord.Ref) -> None:
        """Ray runs this again after a crash, and the reference is as good as before."""
        self.model = Transformer(seed=2)
        with tensord.connect() as td:
            td.receive(ref, out=self.model.state_dict())

    def run(self, tokens: list[int]) -> tuple[int, Any]:
        return os.getpid(), self.model(torch.tensor(tokens)).tolist()

    def run_with(self, state: dict[str, torch.Tensor], tokens: list[int]) -> Any:
        model = Transformer(seed=3)
        model.load_state_dict(state)
        return model(torch.tensor(tokens)).tolist()


def moved_bytes(td: tensord.Client) -> int:
    return int(td.status()["counters"]["local_bytes"])


def main(td: tensord.Client, path: Path) -> None:
    original, tokens = Transformer(seed=1), random_tokens(0, 12).tolist()
    expected = original(torch.tensor(tokens)).tolist()
    save_file(original.state_dict(), path)
    loader = Loader.remote(path)
    ref = ray.get(loader.publish.remote())
    replicas = [Replica.remote(ref) for _ in range(REPLICAS)]
    answers = ray.get([replica.run.remote(tokens) for replica in replicas])
    assert all(output == expected for _, output in answers)
    print(f"{REPLICAS} replicas loaded by reference give the same output as the original")

    ray.kill(replicas[0], no_restart=False)
    pid = first_pid = answers[0][0]
    while pid == first_pid:
        pid, output = ray.get(replicas[0].run.remote(tokens))
    assert output == expected
    print("a replica that Ray restarted gives the same output")

    before = moved_bytes(td)
    assert ray.get(replicas[1].run_with.remote(loader.weights.remote(), tokens)) == expected
    size = sum(tensor.nbytes for tensor in original.state_dict().values())
    assert moved_bytes(td) - before >= size
    print("as Ray's tensor transport, tensord moved the weights")


def start_ray_on_loopback(home: str) -> None:
    """Even with usage statistics off, Ray asks the clouds' metadata servers where it runs, unless
    it finds a cluster configuration in the home folder."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ |= {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0"}
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)


if __name__ == "__main__":
    torch.set_num_threads(1)  # as Ray sets for its actors, so that the sums round alike
    with tensord.private_daemon() as daemon, tempfile.TemporaryDirectory() as folder:
        os.environ["TENSORD_SOCKET"] = daemon.socket
        start_ray_on_loopback(folder)
        try:
            with daemon.connect() as client:
                main(client, Path(folder, "model.safetensors"))
        finally:
            ray.shutdown()
