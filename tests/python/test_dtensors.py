"""Real DTensors, in four processes on two hosts. PyTorch itself says what each rank should hold."""

import copy
import itertools
import multiprocessing
import random
import traceback

import pytest
import tensord
from support import PATIENCE, ROUNDS

pytestmark = pytest.mark.conda

RANKS = 4


def serve(rank, store, socket, hosts, orders):
    import torch

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    td = tensord.connect(socket)
    while job := orders.recv():
        try:
            orders.send((None, job(td, hosts, torch)))
        except Exception:
            orders.send((traceback.format_exc(), None))


@pytest.fixture(scope="module")
def on_every_rank(daemons, tmp_path_factory):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
    hosts, ranks = [daemons[2].address, daemons[0].address], {}

    def stop():
        while ranks:
            ranks.popitem()[1].kill()

    def start():
        store = tmp_path_factory.mktemp("ranks") / "store"
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            arguments = rank, store, daemons[rank // 2 * 2].socket, hosts, theirs
            ranks[ours] = context.Process(target=serve, args=arguments)
            ranks[ours].start()
            theirs.close()

    def run(job):
        if not ranks:
            start()
        results = {}
        for pipe in ranks:
            pipe.send(job)
        while len(results) < RANKS:
            ready = multiprocessing.connection.wait(ranks.keys() - results.keys(), PATIENCE)
            failure, result = ready[0].recv() if ready else ("the ranks hang", None)
            if failure:
                stop()  # the others may be waiting in a collective
                pytest.fail(failure)
            results[ready[0]] = result
        return [results[pipe] for pipe in ranks]

    yield run
    stop()


def mesh_of(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[-len(shape) :])


def reshard_at_random(td, hosts, torch):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    def placed(x):
        mesh, dims = rng.choice(meshes), range(x.ndim)
        choices = [Replicate(), *map(Shard, dims)]
        choices += [_StridedShard(dim, split_factor=rng.randint(2, 3)) for dim in dims]
        placements = [rng.choice(choices) for _ in range(mesh.ndim)]
        return distribute_tensor(x, mesh, placements, src_data_rank=None)

    rng, meshes = random.Random(4), [mesh_of(4), mesh_of(2, 2)]
    for step in range(10 * ROUNDS):
        shapes = [[rng.randint(1, 14) for _ in range(rng.randrange(4))] for _ in range(12)]
        wholes = [torch.arange(float(torch.Size(each).numel())).view(each) for each in shapes]
        td.publish("x", list(map(placed, wholes)), step, readers=2 * RANKS)
        assert all(map(torch.equal, td.receive(hosts, "x", step), wholes))
        expected = list(map(placed, wholes))
        got = td.receive_async(hosts, "x", step, out=[each * 0 - 1 for each in expected]).result()
        for one, other in zip(got, expected):
            assert torch.equal(one.to_local(), other.to_local()), (other.shape, other.placements)


def test_resharding_between_random_placements(a, c, on_every_rank):
    on_every_rank(reshard_at_random)


def model_of(torch, seed, hidden=13):
    torch.manual_seed(seed)
    nn = torch.nn
    return nn.Sequential(nn.Linear(6, hidden), nn.Linear(hidden, 6), nn.Linear(6, 3))


def parallelise(model, mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


def same_weights(state, model):
    return all(state[key].equal(each) for key, each in model.state_dict().items())


def fsdp_over_tensor_parallel(td, hosts, torch):
    from torch.distributed.fsdp import fully_shard

    mesh, line = mesh_of(2, 2), mesh_of(4)
    for step, hidden in enumerate([8, 13, 5, 3]):
        whole = model_of(torch, step, hidden)
        trainer = fully_shard(parallelise(copy.deepcopy(whole), mesh["tp"]), mesh=mesh["dp"])
        td.publish("m", trainer.state_dict(), step, keep=True, dtype=torch.bfloat16)
        assert same_weights(td.receive(hosts, "m", step), whole.bfloat16())
        worker = fully_shard(model_of(torch, 99, hidden), mesh=line)
        td.receive(hosts, "m", step, out=worker, cast=True)
        assert worker(torch.ones(6)).equal(whole.float()(torch.ones(6)))


def test_fsdp_over_tensor_parallel_with_uneven_and_empty_shards(a, c, on_every_rank):
    on_every_rank(fsdp_over_tensor_parallel)


def lend_while_training(td, hosts, torch):
    from torch.distributed.fsdp import fully_shard

    whole, mesh = model_of(torch, 0), mesh_of(4)
    model = fully_shard(copy.deepcopy(whole), mesh=mesh)
    optimisers = [torch.optim.SGD(each.parameters(), 0.125, 0.5) for each in (model, whole)]
    for step in range(4):
        if step in (0, 2):  # before FSDP's lazy start, and after a forward that left it unsharded
            td.share(model)
        for each, optimiser in zip((model, whole), optimisers):
            optimiser.zero_grad()
            each(torch.ones(6)).square().sum().backward()
            optimiser.step()
        loan = td.publish("m", model.state_dict(), step, lend=True, readers=RANKS)
        got = td.receive(hosts, "m", step)
        assert all(got[k].equal(each.full_tensor()) for k, each in model.state_dict().items())
        torch.testing.assert_close(got, dict(whole.state_dict()))
        assert loan.released.result(PATIENCE) == "read"
        model(torch.ones(6))

    td.publish("opt", optimisers[0].state_dict(), readers=RANKS)
    torch.testing.assert_close(
        td.receive(hosts, "opt")["state"], optimisers[1].state_dict()["state"]
    )


def test_a_shared_fsdp_model_is_lent_while_it_trains(a, c, on_every_rank):
    on_every_rank(lend_while_training)


def stages_and_experts(td, hosts, torch):
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, experts = mesh_of(2, 2), torch.arange(5 * 6.0).view(5, 2, 3)
    stage = mesh.get_coordinate()[0]
    state = {f"{stage}.experts": distribute_tensor(experts + stage, mesh["tp"], [Shard(0)])}
    td.publish("moe", state, keep=True)
    got = td.receive(hosts, "moe", index={"0.experts": [4, 0, 3], "1.experts": 2}, details=True)
    assert got.value["0.experts"].equal(experts[[4, 0, 3]])
    assert got.value["1.experts"].equal(experts[2] + 1)
    td.publish(f"stage{stage}", state, group=mesh["tp"].get_group(), keep=True)
    alone = td.receive(hosts, f"stage{1 - stage}", details=True)
    assert list(alone.value) == [f"{1 - stage}.experts"]
    return got.run, alone.run


def test_pipeline_stages_experts_and_subgroups(a, c, on_every_rank):
    runs, subgroup_runs = zip(*on_every_rank(stages_and_experts))
    assert len(set(runs)) == 1 and len({*runs, *subgroup_runs}) == 3


def publish_partial(td, hosts, torch):
    from torch.distributed.tensor import DTensor, Partial

    with pytest.raises(tensord.InvalidArgumentError, match=r"\['grad'\].*Partial.*redistribute"):
        td.publish("g", {"grad": DTensor.from_local(torch.ones(2), mesh_of(4), [Partial()])})


def test_partial_sums_are_refused(a, c, on_every_rank):
    on_every_rank(publish_partial)


def test_fsdps_rows_on_meshes_of_any_size(torch):
    from tensord._dtensor import Split, runs_of

    def chunk(x, count, chosen):
        return [*x.chunk(count), *[x[:0]] * count][chosen]

    for size, dp, tp in itertools.product(range(1, 30), range(2, 5), range(2, 5)):
        for i, j in itertools.product(range(dp), range(tp)):
            held = chunk(chunk(torch.arange(size), tp, j), dp, i).tolist()
            runs = runs_of(size, (Split(dp, i, tp), Split(tp, j, 1)), len(held))
            assert list(itertools.chain(*runs)) == held
