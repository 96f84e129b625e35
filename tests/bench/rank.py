"""What the PyTorch processes of a benchmark share. Rank 0 reads, and keeps the time.

Each line of input is {"job", "count", ...}, and gets a line of JSON back when the job is done.
"""

import datetime
import itertools
import json
import statistics
import sys
import time

import torch
import torch.distributed as dist

RANK, RANKS, FOLDER, SOCKET, PEER = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
OTHER = 1 - RANK
IS_READER = RANK < RANKS / 2
steps = itertools.count()

torch.set_num_threads(1)
dist.init_process_group(
    "gloo", f"file://{FOLDER}/gloo", datetime.timedelta(minutes=30), world_size=RANKS, rank=RANK
)
groups = [dist.group.WORLD, dist.new_group()]


def content(size, dtype, salt):
    period = (torch.arange(min(size, 251 * 8)) + salt).to(torch.uint8)
    return period.repeat(-(-size // len(period)))[:size].clone().view(dtype)


def verify(got, wanted):
    assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8)), "wrong bytes"


def timed(count, once, warm_up=2):
    for _ in range(warm_up):
        once()
    dist.barrier()
    times = []
    for _ in range(count):
        start = time.perf_counter()
        once()
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times), "p99": sorted(times)[int(0.99 * count)]}


def post_to_gloo(flat, ways, tag=0):
    """Sends or receives it in equal parts, each on a group of its own."""
    post = dist.irecv if IS_READER else dist.isend
    parts = zip(flat.view(torch.uint8).chunk(ways), groups, strict=False)
    return [post(part, OTHER, group, tag=tag) for part, group in parts]


def move_by_gloo(flat, ways=2):
    for work in post_to_gloo(flat, ways):
        work.wait()


def serve(jobs):
    for line in sys.stdin:
        request = json.loads(line)
        result = jobs[request.pop("job")](**request)
        dist.barrier()
        print(json.dumps(result), flush=True)
