#!/usr/bin/env python3
"""Measures ibcomm's GPU targets on this node, each against a bound from the same run.

Gloo and NCCL are timed through PyTorch, where it is installed. All traffic stays on this host.
The exit status is 1 if a part failed; a missed target or a skipped part does not change it.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

KERNEL_TARGET = 0.85
STAGED_TARGET = 0.70
GLOO_TARGET = 10.0

MIB = 1 << 20
WARM_UPS = 3
WORKER = "--torch-worker"
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

T = TypeVar("T")


class Skipped(Exception):
    """A part that this node cannot run."""


class Failed(Exception):
    """A part that should have run."""


@dataclass(frozen=True)
class Kernels:
    """What kernel_bandwidth measured. Rates are in GB/s."""

    device: str
    gpus: int
    copy: float
    sums: dict[str, float]
    to_device: float
    to_host: float
    both_at_once: float

    def __str__(self) -> str:
        return (
            f"{self.device}, of {self.gpus}; pinned copies, GB/s: {self.to_device:.1f} up, "
            f"{self.to_host:.1f} down, {self.both_at_once:.1f} each way at once"
        )


@dataclass(frozen=True)
class Allreduce:
    """The slowest rank's milliseconds for one call. PyTorch has only the in-place kind."""

    in_place: float
    out_of_place: float | None = None

    def __str__(self) -> str:
        other = f", {self.out_of_place:.2f} ms out of place" if self.out_of_place else ""
        return f"{self.in_place:.2f} ms in place{other}"


def run(commands: Sequence[Sequence[object]], variables: dict[str, str], limit: float) -> Any:
    """Runs the commands side by side, and returns the JSON that they print between them."""
    deadline = time.monotonic() + limit
    with tempfile.TemporaryFile() as output, contextlib.ExitStack() as cleanup:
        children = []
        for command in commands:
            words = [str(word) for word in command]
            child = subprocess.Popen(words, stdout=output, env={**os.environ, **variables})
            cleanup.callback(child.wait)
            cleanup.callback(child.kill)
            children.append(child)
        while True:
            statuses = [child.poll() for child in children]
            if status := next(filter(None, statuses), None):
                raise Failed(f"exit status {status}")
            if None not in statuses:
                output.seek(0)
                return json.load(output)
            if time.monotonic() > deadline:
                raise Failed(f"no result in {limit:g} s")
            time.sleep(0.05)


@dataclass
class Bench:
    """Runs the parts, and remembers whether any failed."""

    programs: Path
    size: int
    iterations: int
    limit: float
    failed: bool = False

    def part(self, name: str, measure: Callable[[], T]) -> T | None:
        try:
            result = measure()
        except Skipped as why:
            print(f"{name}: skipped: {why}", flush=True)
        except (Failed, OSError, ValueError, LookupError) as why:
            print(f"{name}: FAILED: {why}", flush=True)
            self.failed = True
        else:
            print(f"{name}: {result}", flush=True)
            return result
        return None

    def kernels(self) -> Kernels:
        command = [self.programs / "kernel_bandwidth", "--json", "--size", self.size]
        report = run([command], {}, self.limit)
        sums = {name: kernel["rate"] for name, kernel in report["sum"].items()}
        return Kernels(report["device"], report["gpus"], report["copy"], sums, **report["pinned"])

    def ibcomm(self, where: str, ranks: int = 2, ipc: bool = True) -> Allreduce:
        command = [self.programs / "ibcomm", "bench", "allreduce", *where.split(), "--json"]
        command += ["--ranks", ranks, "-b", self.size, "-e", self.size, "-d", "float"]
        command += ["-n", self.iterations, "-w", WARM_UPS, "-a", "max"]
        row = run([command], {"IBCOMM_GPU_IPC": str(int(ipc))}, self.limit)["rows"][0]
        if row["in_place"]["wrong"] or row["out_of_place"]["wrong"]:
            raise Failed("wrong results")
        return Allreduce(row["in_place"]["time_us"] / 1e3, row["out_of_place"]["time_us"] / 1e3)

    def torch(self, backend: str, ranks: int = 2) -> Allreduce:
        with tempfile.TemporaryDirectory() as folder:
            worker = [sys.executable, __file__, WORKER, backend, Path(folder, "store")]
            numbers = [ranks, self.size, self.iterations]
            commands = [[*worker, rank, *numbers] for rank in range(ranks)]
            # Importing PyTorch from a cold disk is slow.
            report = run(commands, LOOPBACK_ONLY, 2 * self.limit)
        if "skipped" in report:
            raise Skipped(report["skipped"])
        return Allreduce(report["ms"])

    def nccl(self, gpus: int) -> Allreduce:
        if gpus < 2:
            raise Skipped(f"it needs two GPUs or more, not {gpus}")
        return self.torch("nccl", gpus)


def time_torch(backend: str, store: str, rank: int, ranks: int, size: int, calls: int) -> float:
    """One rank of PyTorch's allreduce on CUDA tensors. Returns the slowest rank's milliseconds."""
    try:
        import torch  # type: ignore[import-not-found, unused-ignore]
        import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]
    except ImportError as error:
        raise Skipped(f"no PyTorch ({error})") from error
    if not torch.cuda.is_available():
        raise Skipped("PyTorch finds no GPU")
    if not (dist.is_available() and dist.is_backend_available(backend)):
        raise Skipped(f"this PyTorch has no {backend}")

    torch.cuda.set_device(rank % torch.cuda.device_count())
    # A file, since the TCP store would listen on every interface.
    meeting = dist.FileStore(store, ranks)
    patience = timedelta(minutes=2)
    dist.init_process_group(backend, store=meeting, rank=rank, world_size=ranks, timeout=patience)
    data = torch.full((size // 4,), rank + 1.0, dtype=torch.float32, device="cuda")
    dist.all_reduce(data)
    if not bool((data == ranks * (ranks + 1) // 2).all()):
        raise Failed(f"{backend} gave a wrong sum")

    def slowest(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            dist.all_reduce(data)
        torch.cuda.synchronize()
        each = torch.tensor([(time.perf_counter() - started) / count * 1e3], device="cuda")
        dist.all_reduce(each, op=dist.ReduceOp.MAX)
        return float(each.item())

    # Its last step also brings the ranks into line.
    slowest(WARM_UPS)
    milliseconds = slowest(calls)
    dist.destroy_process_group()
    return milliseconds


def torch_worker(backend: str, store: str, *numbers: str) -> None:
    # The libraries' own logging must not land in the report.
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        rank, ranks, size, calls = map(int, numbers)
        report: dict[str, object]
        try:
            report = {"ms": time_torch(backend, store, rank, ranks, size, calls)}
        except Skipped as why:
            report = {"skipped": str(why)}
        if rank == 0:
            json.dump(report, output)


def staged_bound(size: int, kernels: Kernels, link: Allreduce) -> float:
    """The milliseconds of the slowest stage of a staged allreduce between two ranks."""
    # Each rank copies `size` bytes each way. Ranks on one GPU share its PCIe link.
    sharing = 2 if kernels.gpus == 1 else 1
    copies = sharing * size / kernels.both_at_once / 1e6
    transfer = min(filter(None, (link.in_place, link.out_of_place)))
    print(
        f"bound for staging, the slower of: {sharing} x {size // MIB} MiB each way over PCIe, "
        f"{copies:.2f} ms; the link, {transfer:.2f} ms"
    )
    return max(copies, transfer)


def print_targets(
    kernels: Kernels | None,
    staged: Allreduce | None,
    bound: float | None,
    ipc: Allreduce | None,
    gloo: Allreduce | None,
) -> None:
    def row(name: str, got: float | None, against: float | None, unit: str, goal: float) -> None:
        form = "{:.0%}" if goal <= 1 else "{:.1f}x"
        ratio, verdict = "-", "unmeasured"
        if got and against:
            share = against / got if unit == "ms" else got / against
            ratio, verdict = form.format(share), "met" if share >= goal else "MISSED"
        figures = [f"{value:.2f} {unit}" if value else "-" for value in (got, against)]
        print(line.format(name, *figures, ratio, form.format(goal), verdict))

    line = "{:44}{:>14}{:>14}{:>8}{:>8}  {}"
    print("\n" + line.format("target", "measured", "against", "ratio", "goal", "verdict"))
    for name in ("f32", "bf16"):
        rate, copy = (kernels.sums[name], kernels.copy) if kernels else (None, None)
        row(f"{name} sum, against a device copy", rate, copy, "GB/s", KERNEL_TARGET)
    staged_ms, ipc_ms, gloo_ms = (it.in_place if it else None for it in (staged, ipc, gloo))
    row("staged allreduce, against copies and link", staged_ms, bound, "ms", STAGED_TARGET)
    row("IPC allreduce, against Gloo", ipc_ms, gloo_ms, "ms", GLOO_TARGET)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("bin_dir", type=Path, help="the folder with ibcomm and kernel_bandwidth")
    option("--mib", type=positive, default=256, help="MiB in an allreduce (default: 256)")
    option("--iterations", type=positive, default=10, help="timed calls (default: 10)")
    option("--limit", type=positive, default=45, help="seconds for each part (default: 45)")
    args = parser.parse_args()
    bench = Bench(args.bin_dir.resolve(), args.mib * MIB, args.iterations, args.limit)

    print(f"f32 sums of {args.mib} MiB, between two ranks unless more are named", flush=True)
    kernels = bench.part("GPU", bench.kernels)
    link = bench.part("link", lambda: bench.ibcomm("--device cpu --memory buffer"))
    staged = bench.part("staged", lambda: bench.ibcomm("--device cuda", ipc=False))
    ipc = bench.part("IPC", lambda: bench.ibcomm("--device cuda"))
    gloo = bench.part("Gloo", lambda: bench.torch("gloo"))
    gpus = kernels.gpus if kernels else 0
    if bench.part("NCCL, a rank to each GPU", lambda: bench.nccl(gpus)):
        bench.part("ibcomm, a rank to each GPU", lambda: bench.ibcomm("--device cuda", gpus))

    bound = staged_bound(bench.size, kernels, link) if kernels and link else None
    print_targets(kernels, staged, bound, ipc, gloo)
    return int(bench.failed)


if __name__ == "__main__":
    if sys.argv[1:2] == [WORKER]:
        torch_worker(*sys.argv[2:])
    else:
        sys.exit(main())
