"""Errors, signals, threads and exits."""

import os
import pickle
import signal
import sys
import threading
from functools import partial

import ibcomm
import numpy as np
import pytest
from job import FORKS, PATIENCE, die, fork, ranks, refused, run_script


def once_the_gil_is_released(action, *arguments):
    """Has another thread act, but only when this one lets go of the GIL by itself."""
    may_act = threading.Event()
    sys.setswitchinterval(1000)
    threading.Thread(target=lambda: may_act.wait() and action(*arguments)).start()
    may_act.set()


def interrupt_the_next_wait(number=signal.SIGINT):
    once_the_gil_is_released(os.kill, os.getpid(), number)


@ranks(2)
def test_a_mismatch_names_both_calls_and_stays(comm):
    for _ in range(2):
        with pytest.raises(ibcomm.MismatchError, match=r"3 f64.*4 f64|4 f64.*3 f64") as caught:
            comm.allreduce(np.ones(3 + comm.rank))
    assert isinstance(caught.value, ibcomm.Error) and caught.value.code == 1


@ranks(3, killed=[1])
def test_a_death_is_named_and_the_survivors_go_on(comm):
    with pytest.raises(ibcomm.PeerError, match="rank 1") as caught:
        comm.barrier()
        die() if comm.rank == 1 else comm.start_barrier().wait()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.kind, error.rank) == (ibcomm.PeerError, "PeerFailed", 1)
    assert error.code == 6

    smaller, survivors = comm.shrink()
    with refused("closed"):
        comm.barrier()
    with smaller:
        data = np.array([comm.rank + 1])
        smaller.allreduce(data)
        assert (survivors, data) == ([0, 2], 4)


def test_a_late_rank_is_named():
    has_given_up = FORKS.Event()

    def body(rank):
        comm = ibcomm.Communicator.from_env(timeout=2 if rank == 0 else None)
        if rank == 1:
            return has_given_up.wait(PATIENCE)
        with pytest.raises(ibcomm.PeerError) as caught:
            comm.barrier()
        has_given_up.set()
        return caught.value.kind, caught.value.rank

    assert fork(2, body) == [("Timeout", 1), True]


@ranks(2)
def test_an_exception_in_a_with_block_reaches_the_others(comm):
    kind = ZeroDivisionError if comm.rank == 0 else ibcomm.PeerError
    with refused("division by zero", kind), comm:
        comm.allreduce(np.array([1 / comm.rank]))


@pytest.mark.parametrize("wait", [lambda it: it.barrier(), lambda it: it.start_barrier().wait()])
def test_other_threads_run_during_a_wait(wait):
    has_run = FORKS.Event()

    def body(rank):
        with ibcomm.Communicator.from_env() as comm:
            if rank == 0:
                once_the_gil_is_released(has_run.set)
            else:
                assert has_run.wait(PATIENCE)
            wait(comm)

    fork(2, body)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda comm: partial(comm.allreduce, bytearray(1 << 20)),
        lambda comm: comm.start_barrier().wait,
        lambda comm: partial(comm.recv, bytearray(1), source=1),
        lambda comm: partial(comm.split, 0),
        lambda comm: comm.close,
    ],
    ids=["allreduce", "request", "recv", "split", "close"],
)
def test_ctrl_c_ends_a_wait_and_fails_the_others(prepare):
    has_ended = FORKS.Barrier(2)

    def body(rank):
        comm = ibcomm.Communicator.from_env()
        if rank == 0:
            # A start releases the GIL too, and a signal after it would come outside any wait.
            wait = prepare(comm)
            with pytest.raises(KeyboardInterrupt):
                interrupt_the_next_wait()
                wait()
        has_ended.wait(PATIENCE)
        if rank == 1:
            with refused("rank 0.*KeyboardInterrupt", ibcomm.PeerError):
                comm.recv(bytearray(1), source=0)
        has_ended.wait(PATIENCE)

    fork(2, body)


@pytest.mark.parametrize("present", [0, 1])
def test_ctrl_c_ends_the_start(present):
    def body(rank):
        if rank == present:
            with pytest.raises(KeyboardInterrupt):
                interrupt_the_next_wait()
                ibcomm.Communicator.from_env()

    fork(2, body)


def test_a_handler_that_returns_leaves_the_call_alone():
    has_handled = FORKS.Event()

    def body(rank):
        def handle(*_):
            with refused("signal handler"):
                comm.barrier()
            has_handled.set()

        with ibcomm.Communicator.from_env() as comm:
            data = np.ones(1)
            if rank == 0:
                signal.signal(signal.SIGUSR1, handle)
                interrupt_the_next_wait(signal.SIGUSR1)
            else:
                assert has_handled.wait(PATIENCE)
            comm.allreduce(data)
            return data[0]

    assert fork(2, body) == [2, 2]


@ranks(2)
def test_another_thread_can_abort_a_wait(comm):
    if comm.rank == 0:
        once_the_gil_is_released(comm.abort, "the loss is NaN")
    with refused("the loss is NaN", ibcomm.PeerError):
        comm.recv(bytearray(1), source=1 - comm.rank)


@ranks(2)
def test_threads_take_turns(comm):
    sums = np.ones((4, 30, 10))

    def reduce_all(rows):
        for row in rows:
            comm.allreduce(row)

    threads = [threading.Thread(target=reduce_all, args=[rows]) for rows in sums]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (sums == 2).all()


@ranks(2)
def test_a_forked_child_is_refused_and_harms_nothing(comm):
    def child(_):
        with refused("forked child"):
            comm.barrier()

    request = comm.start_recv(bytearray(1), source=1 - comm.rank)
    fork(1, child)
    comm.send(b"x", dest=1 - comm.rank)
    request.wait()


def test_an_exit_without_a_close_is_no_death():
    script = """
        import ibcomm
        comm, data = ibcomm.Communicator.from_env(), bytearray(1 << 20)
        if comm.rank == 0:
            comm.start_send(b"x" * len(data), dest=1)
        else:
            comm.recv(data, source=0)
            try:
                comm.recv(data, source=0)
            except ibcomm.PeerError as error:
                print(data.count(b"x"), error.kind)
    """
    assert run_script(2, script) == [(0, ""), (0, f"{1 << 20} PeerClosed\n")]


def test_an_uncaught_exception_reaches_the_others():
    script = """
        import ibcomm
        comm = ibcomm.Communicator.from_env()
        assert comm.rank == 1, "the data are missing"
        comm.barrier()
    """
    _, (status, output) = run_script(2, script)
    last_line = output.splitlines()[-1]
    assert status == 1 and last_line.startswith("ibcomm.PeerError: rank 0")
    assert "the data are missing" in last_line


def test_an_uncaught_exception_ends_another_threads_wait():
    script = """
        import ibcomm, threading
        comm = ibcomm.Communicator.from_env()
        waiter = threading.Thread(target=lambda: comm.recv(bytearray(1), source=1 - comm.rank))
        waiter.start()
        assert comm.rank == 1, "the data are missing"
    """
    (status, _), (_, output) = run_script(2, script)
    assert status == 1 and "ibcomm.PeerError" in output and "the data are missing" in output


def test_a_keyword_that_one_rank_refuses_fails_every_start():
    def body(rank):
        with refused("timeout=.soon", ibcomm.Error):
            ibcomm.Communicator.from_env(timeout=["10m", "soon"][rank])

    fork(2, body)


def test_python_exits_while_a_daemon_thread_waits():
    script = """
        import ibcomm, sys, threading
        comm = ibcomm.Communicator.from_env()
        def wait():
            try:
                comm.recv(bytearray(1), source=1 - comm.rank)
            except ibcomm.Error:
                pass
        sys.setswitchinterval(1000)
        threading.Thread(target=wait, daemon=True).start()
        sys.setswitchinterval(0.005)
    """
    assert run_script(2, script) == [(0, "")] * 2
