"""Jobs that use the PyTorch backend."""

import functools
import sys
import tempfile

import torch._dynamo  # noqa: F401 - DDP and the optimisers would import it in every rank.
import torch.distributed as dist
from job import fork, in_place_of_first_argument


def fork_group(size, body, killed=(), backend="ibcomm"):
    """Runs `body(rank)` in each process of a new default group."""
    with tempfile.TemporaryDirectory() as folder:

        def be(rank):
            dist.init_process_group(backend, f"file://{folder}/store", world_size=size, rank=rank)
            result = body(rank)
            dist.destroy_process_group()
            return result

        return fork(size, be, killed)


def torch_ranks(size, killed=()):
    """Runs a test on each of `size` ranks, with its rank as the first argument."""
    run = functools.partial(fork_group, size, killed=killed)
    return lambda test: in_place_of_first_argument(test, run)


def torchrun(*arguments):
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *arguments]


def torchrun_on_loopback(*arguments):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    return torchrun("--local-addr=127.0.0.1", *meeting, *arguments)
