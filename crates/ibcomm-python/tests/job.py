"""Jobs of real processes. Most are forks, since importing PyTorch takes seconds."""

import contextlib
import functools
import inspect
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback

import ibcomm
import pytest

# Only a test that hangs reaches it.
PATIENCE = 240
FORKS = multiprocessing.get_context("fork")


def need(is_there, word, why):
    """Skips the test for want of something, or fails it if that was asked for."""
    if not is_there:
        required = os.environ.get("IBCOMM_TEST_REQUIRE", "").split(",")
        (pytest.fail if word in required else pytest.skip)(why)


def await_that(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def places(size):
    """The variables of each rank of a new job."""
    common = {"IBCOMM_SIZE": str(size), "IBCOMM_TOKEN": secrets.token_hex(16)}
    return [common | {"IBCOMM_RANK": str(rank)} for rank in range(size)]


def fork(size, body, killed=()):
    """Runs `body(rank)` in each of `size` processes, and returns what they return."""

    def be(rank, place, pipe):
        os.environ.update(place)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            pipe.send((body(rank), None))
        except BaseException:  # noqa: BLE001 - pytest's failures are no Exceptions.
            pipe.send((None, f"on rank {rank}:\n{traceback.format_exc()}"))

    processes, pipes = [], []
    try:
        for rank, place in enumerate(places(size)):
            reader, writer = FORKS.Pipe(duplex=False)
            processes.append(FORKS.Process(target=be, args=(rank, place, writer)))
            processes[-1].start()
            pipes.append(reader)
            writer.close()
        deadline, outcomes = time.monotonic() + PATIENCE, []
        for rank, pipe in enumerate(pipes):
            try:
                has_ended = pipe.poll(max(deadline - time.monotonic(), 0))
                outcomes.append(pipe.recv() if has_ended else (None, f"rank {rank} hangs"))
            except EOFError:
                outcomes.append((None, None if rank in killed else f"rank {rank} died"))
    finally:
        for process in processes:
            process.kill()
            process.join()
    if failures := [failure for _, failure in outcomes if failure]:
        pytest.fail("\n".join(failures), pytrace=False)
    return [result for result, _ in outcomes]


def in_place_of_first_argument(test, run):
    """Makes a test of `run(body)`, where `body` is `test` with all arguments but its first."""

    @functools.wraps(test)
    def wrapper(**arguments):
        run(functools.partial(test, **arguments))

    wrapper.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values()][1:])
    return wrapper


def ranks(size, killed=(), **settings):
    """Runs a test on each of `size` ranks, with its communicator as the first argument."""

    def be(body, _):
        comm = ibcomm.Communicator.from_env(**settings)
        try:
            body(comm)
        except BaseException as error:
            comm.abort(repr(error))
            raise
        with contextlib.suppress(ibcomm.Error):
            comm.close()

    def run(body):
        fork(size, functools.partial(be, body), killed)

    return lambda test: in_place_of_first_argument(test, run)


def run_together(commands, variables=None):
    """Runs programs side by side, and returns the status and all output of each."""
    with contextlib.ExitStack() as stack:
        processes = []
        for command, own in zip(commands, variables or [{}] * len(commands), strict=True):
            output = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(command, env=os.environ | own, stdout=output, stderr=output)
            stack.enter_context(process)
            # torchrun then ends its workers.
            stack.callback(process.terminate)
            processes.append((process, output))
        statuses = [process.wait(PATIENCE) for process, _ in processes]
        for _, output in processes:
            output.seek(0)
        return [(status, output.read()) for status, (_, output) in zip(statuses, processes)]


def run_script(size, script):
    """Runs it in `size` new interpreters, for tests of how those end."""
    return run_together([[sys.executable, "-c", textwrap.dedent(script)]] * size, places(size))


def refused(words, kind=ibcomm.InvalidArgumentError):
    return pytest.raises(kind, match=words)
