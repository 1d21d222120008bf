"""The backend's start, and its ends."""

import os
import signal
import sys
import textwrap
import threading
from datetime import timedelta

import ddp
import ibcomm
import pytest
import torch
import torch.distributed as dist
from job import FORKS, PATIENCE, await_that, die, fork, refused, run_together
from torch.nn.parallel import DistributedDataParallel
from torch_job import fork_group, torch_ranks, torchrun_on_loopback

SOON = timedelta(seconds=2)


def start(folder, rank, size, **options):
    store = dist.FileStore(str(folder / "store"))
    dist.init_process_group("ibcomm", store=store, rank=rank, world_size=size, **options)


def test_the_store_is_all_that_a_start_needs_and_serves_again(tmp_path):
    def body(rank):
        os.environ.update(IBCOMM_RANK="5", IBCOMM_SIZE="9", IBCOMM_TOKEN="")
        for _ in range(2):
            start(tmp_path, rank, 3)
            data = torch.tensor([rank])
            dist.all_reduce(data)
            assert data.item() == 3
            dist.destroy_process_group()
            assert threading.active_count() == 1

    # The second job finds the first one's keys.
    for _ in range(2):
        fork(3, body)


@pytest.mark.parametrize("absent", [0, 1])
def test_the_timeout_bounds_the_start(tmp_path, absent):
    def body(rank):
        if rank != absent:
            with refused(f"rank {absent} did not arrive", ibcomm.PeerError):
                start(tmp_path, rank, 2, timeout=timedelta(seconds=0.3))

    fork(2, body)


def test_a_bad_setting_fails_every_ranks_start(tmp_path):
    def body(rank):
        os.environ["IBCOMM_CHUNKSIZE"] = ["", "large"][rank]
        with refused("IBCOMM_CHUNKSIZE", ibcomm.Error):
            start(tmp_path, rank, 2)

    fork(2, body)


def test_ctrl_c_ends_the_start(tmp_path):
    def body(_):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            start(tmp_path, 0, 2)

    fork(1, body)


def test_the_timeout_bounds_a_call():
    has_given_up = FORKS.Event()

    def body(rank):
        group = dist.new_group(timeout=SOON if rank == 0 else None)
        if rank == 0:
            with refused("waited 2s.* for rank 1", ibcomm.PeerError):
                dist.all_reduce(torch.ones(1), group=group)
            has_given_up.set()
        assert has_given_up.wait(PATIENCE)
        dist.barrier()

    fork_group(2, body)


def test_a_monitored_barrier_names_who_is_missing():
    has_given_up = FORKS.Event()

    def body(rank):
        dist.group.WORLD.monitored_barrier(timedelta(seconds=PATIENCE))
        dist.barrier()
        if rank < 2:
            with refused("rank 2 did not reach", ibcomm.PeerError):
                dist.group.WORLD.monitored_barrier(SOON)
            has_given_up.set()
        assert has_given_up.wait(PATIENCE)

    fork_group(3, body)


@torch_ranks(2)
def test_a_mismatch_raises_on_both_ranks(rank):
    with refused("f32.*f64|f64.*f32", ibcomm.MismatchError):
        dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.float64][rank]))


@torch_ranks(2, killed=[1])
def test_a_death_fails_work_and_its_future(rank):
    if rank == 1:
        dist.recv(torch.ones(1), 0)
        die()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    future = work.get_future()
    dist.isend(torch.ones(1), 1)
    with refused("rank 1", RuntimeError):
        future.wait()
    with refused("rank 1", ibcomm.PeerError):
        work.wait()
    assert work.is_completed() and not work.is_success() and work.exception().rank == 1


@torch_ranks(2)
def test_a_signal_handler_that_destroys_the_group_strands_no_future(rank):
    if rank == 1:
        with refused("closed during a call", ibcomm.PeerError):
            dist.recv(torch.ones(1), 0)
        return
    group = dist.group.WORLD
    work = dist.all_reduce(torch.ones(1), async_op=True)
    future = work.get_future()
    signal.signal(
        signal.SIGALRM, lambda _, frame: frame.f_code.co_name == "wait" and group.shutdown()
    )
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    with refused("closed during a call", ibcomm.PeerError):
        work.wait()
    signal.setitimer(signal.ITIMER_REAL, 0)
    await_that(future.done)


@torch_ranks(3, killed=[1])
def test_a_death_during_the_backward_pass_raises_in_the_others(rank):
    model = DistributedDataParallel(ddp.network())
    loss = model(torch.rand(4, 1, 8, 8)).sum()
    if rank == 1:
        loss.register_hook(lambda _: die())
        for other in (0, 2):
            dist.recv(torch.ones(1), other)
    with refused("rank 1", RuntimeError):
        if rank != 1:
            dist.send(torch.ones(1), 1)
        loss.backward()


def test_torchrun_restarts_a_job_whose_worker_died(tmp_path):
    script = """
        import os, signal, torch, torch.distributed as dist

        # torchrun would otherwise end the survivor before it could report.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        dist.init_process_group("ibcomm")
        if (attempt, dist.get_rank()) == ("0", 1):
            dist.recv(torch.ones(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        if attempt == "0":
            dist.isend(torch.ones(1), 1)
        data = torch.ones(1)
        dist.all_reduce(data, async_op=True).get_future().wait()
        os.write(1, f"attempt {attempt}: {data.item()}\\n".encode())
        # It exits with work outstanding, and without destroy_process_group.
        dist.irecv(data, 1 - dist.get_rank()).get_future()
    """
    (path := tmp_path / "script.py").write_text(textwrap.dedent(script))
    [(status, output)] = run_together([torchrun_on_loopback("--max-restarts=1", path)])
    assert status == 0 and output.count("attempt 1: 2.0\n") == 2, output
    assert "PeerError: rank 1" in output and "attempt 0" not in output


def test_importing_pytorch_loads_nothing_of_the_library():
    script = "import sys, torch; print(torch.distributed.Backend.IBCOMM, 'ibcomm' in sys.modules)"
    assert run_together([[sys.executable, "-c", script]]) == [(0, "ibcomm False\n")]
