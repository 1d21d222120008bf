"""Training gives the losses that it gives with Gloo."""

import functools
import json
import os
import re
import shlex
import subprocess

import ddp
import gpu_ddp
import pytest
import torch
import torch.distributed as dist
from job import await_that, fork, need, run_together
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch_job import fork_group, torch_ranks, torchrun, torchrun_on_loopback

EPOCHS = 2
# The order of a sum of more than two terms may differ.
ROUNDING = 1e-4


def losses_of(model):
    return [loss for loss, _ in ddp.train(model, torch.device("cpu"), EPOCHS)]


def plain_ddp(_):
    return losses_of(DistributedDataParallel(ddp.network()))


def check_against_gloo(losses, size, body):
    assert losses == pytest.approx(fork_group(size, body, backend="gloo")[0], rel=ROUNDING)
    assert losses[-1] < losses[0] / 2


def printed_losses(output):
    return [float(loss) for loss in re.findall(r"^epoch \d+: loss (\S+),", output, re.MULTILINE)]


def test_the_example_under_torchrun():
    [(status, output)] = run_together([torchrun_on_loopback(ddp.__file__, f"--epochs={EPOCHS}")])
    assert status == 0, output
    check_against_gloo(printed_losses(output), 2, plain_ddp)


def test_the_example_across_two_hosts_with_two_ranks_each():
    """xtask makes the hosts, and gives the command that enters each."""
    need("IBCOMM_TEST_HOSTS" in os.environ, "network", "there are no namespace hosts")
    hosts = [shlex.split(host) for host in os.environ["IBCOMM_TEST_HOSTS"].split(";")]
    job = ["--nnodes=2", f"--master-addr={os.environ['IBCOMM_TEST_FIRST_HOST']}"]
    example = [ddp.__file__, f"--epochs={EPOCHS}"]
    commands = [
        host + torchrun(*job, f"--node-rank={index}", *example) for index, host in enumerate(hosts)
    ]
    outcomes = run_together(commands)
    assert [status for status, _ in outcomes] == [0, 0], outcomes
    check_against_gloo(printed_losses(outcomes[0][1]), 4, plain_ddp)

    counters = subprocess.check_output([*hosts[1], "cat", "/proc/net/dev"], text=True)
    received = int(re.search(r"eth0: *(\d+)", counters)[1])
    steps = EPOCHS * len(ddp.digits()[0]) // ddp.GLOBAL_BATCH
    assert received > steps * sum(parameter.nbytes for parameter in ddp.network().parameters())


def ddp_with_options(_):
    model = ddp.network()
    model[0].unused = nn.Parameter(torch.ones(3))
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    return losses_of(DistributedDataParallel(model, bucket_cap_mb=0.01, **options))


def ddp_with_a_hook(_):
    model = DistributedDataParallel(ddp.network(), static_graph=True)
    model.register_comm_hook(None, fp16_compress_hook)
    return losses_of(model)


def ddp_with_sparse_gradients_and_uneven_inputs(rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1)))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    with model.join():
        for _ in range(8 - rank):
            losses.append(model(torch.arange(rank, 6)).square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    return [loss.item() for loss in losses]


def ddp_with_a_sharded_optimizer(rank):
    model, (images, labels) = DistributedDataParallel(ddp.network()), ddp.digits()[0][rank:64:2]
    optimizer, losses = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01), []
    for _ in range(5):
        losses.append(nn.functional.cross_entropy(model(images), labels))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    optimizer.consolidate_state_dict()
    return [loss.item() for loss in losses]


def sharded(shape):
    names = ("replicate", "shard")[-len(shape) :]
    model, mesh = ddp.network(), init_device_mesh("cpu", shape, mesh_dim_names=names)
    for part in (model[3], model[6], model):
        fully_shard(part, mesh=mesh)
    return model


def fsdp2(shape, _):
    return losses_of(sharded(shape))


@pytest.mark.parametrize(
    ("size", "body"),
    [
        (3, ddp_with_options),
        (2, ddp_with_a_hook),
        (2, ddp_with_sparse_gradients_and_uneven_inputs),
        (2, ddp_with_a_sharded_optimizer),
        pytest.param(3, functools.partial(fsdp2, (3,)), id="FSDP2"),
        pytest.param(4, functools.partial(fsdp2, (2, 2)), id="FSDP2 with replicas"),
    ],
)
def test_losses_match_gloos(size, body):
    check_against_gloo(fork_group(size, body)[0], size, body)


def test_the_bundles_gpu_checks_pass_on_the_host(tmp_path):
    fork(gpu_ddp.RANKS, lambda rank: gpu_ddp.run(rank, "cpu", tmp_path / "store"))


@torch_ranks(2)
def test_a_sharded_checkpoint_comes_back(rank, tmp_path):
    state = sharded((2,)).state_dict()
    checkpoint.save(state, checkpoint_id=tmp_path)
    state["6.weight"].zero_()
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert state["6.weight"].full_tensor().equal(ddp.network()[6].weight)


def test_a_trace_shows_gradients_reduced_during_the_backward_pass(tmp_path, monkeypatch):
    width = 256
    monkeypatch.setenv("IBCOMM_TRACE_FILE", str(tmp_path / "job"))

    def reductions_in_trace(rank):
        """Those of gradients that have ended."""
        lines = (tmp_path / f"job.{rank}.json").read_text().splitlines()
        events = [json.loads(line.strip(",")) for line in lines[:-1] if '"collective"' in line]
        calls = [event for event in events if event["ph"] in "BE"]
        return sum(
            begin["name"] == "allreduce" and begin["args"]["bytes"] >= 4 * width**2
            for begin, _end in zip(calls[::2], calls[1::2])
        )

    def body(rank):
        layers = [nn.Linear(width, width, bias=False) for _ in range(4)]
        model = DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=0.1)
        # The first step has one bucket, and shows DDP how to make one for each layer.
        model(torch.ones(1, width)).sum().backward()
        # The next one's backward pass stands still, until three more reductions have ended.
        layers[0].weight.register_hook(lambda _: await_that(lambda: reductions_in_trace(rank) == 4))
        model(torch.ones(1, width)).sum().backward()
        dist.barrier()
        return [layer.weight.grad.sum().item() for layer in layers]

    first, second = fork_group(2, body)
    assert first == second and reductions_in_trace(0) == 5
