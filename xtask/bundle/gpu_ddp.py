"""Tests the PyTorch backend on CUDA tensors, with two ranks on this host.

It needs the package ibcomm and the example ddp.py on PYTHONPATH.
"""

import contextlib
import os
import tempfile
from datetime import timedelta

import ddp
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

RANKS = 2
SLEEP_CYCLES = 200_000_000


def losses(device: torch.device, group: dist.ProcessGroup, wrapper: str) -> torch.Tensor:
    model = ddp.network().to(device)
    if wrapper == "FSDP2":
        fully_shard(model, mesh=DeviceMesh.from_group(group, device.type))
    else:
        model = DistributedDataParallel(model, process_group=group)
    if wrapper == "DDP with a hook":
        model.register_comm_hook(group, fp16_compress_hook)
    return torch.tensor([loss for loss, _ in ddp.train(model, device, 2, group)])


def check_order(device: torch.device, is_async: bool) -> None:
    """Each call's input is written by work that is still queued on a stream of the caller's."""
    is_cuda, mine = device.type == "cuda", dist.get_rank() + 1

    def late(length: int) -> torch.Tensor:
        data = torch.zeros(length, device=device)
        if is_cuda:
            torch.cuda._sleep(SLEEP_CYCLES)
        return data.add_(mine)

    with torch.cuda.stream(torch.cuda.Stream()) if is_cuda else contextlib.nullcontext():
        data, parts = late(1 << 20), [torch.zeros(5, device=device) for _ in range(RANKS)]
        works = [
            dist.all_reduce(data, async_op=is_async),
            dist.all_gather(parts, late(5), async_op=is_async),
        ]
        for work in filter(None, works):
            work.wait()
        assert (data == 3).all(), data
        assert [part.tolist() for part in parts] == [[1] * 5, [2] * 5], parts


def run(rank: int, kind: str, store: str) -> None:
    device = torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
    torch.set_num_threads(1)
    timeout = timedelta(seconds=120)
    dist.init_process_group("ibcomm", f"file://{store}", timeout, RANKS, rank)

    for is_async in (False, True):
        check_order(device, is_async)
    gloo = losses(device, dist.new_group(backend="gloo", timeout=timeout), "DDP")
    for wrapper, tolerance in [("DDP", 1e-4), ("FSDP2", 1e-4), ("DDP with a hook", 2e-2)]:
        ours = losses(device, dist.group.WORLD, wrapper)
        torch.testing.assert_close(ours, gloo, rtol=tolerance, atol=0)
        if rank == 0:
            print(f"ok {wrapper} on {kind}: losses {ours.tolist()}, Gloo's DDP {gloo.tolist()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, ("cuda", f"{folder}/store"), RANKS)
