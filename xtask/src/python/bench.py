"""Times ibcomm beside Gloo, in alternating batches in the same processes. Run it under torchrun."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import ddp
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCH_SECONDS = 0.1
LEAST_CALLS, MOST_CALLS = 3, 5000
LOCAL_BATCH = 48

# Does the work once, and returns the seconds that count.
Trial = Callable[[], float]


def of_slowest_rank(seconds: float) -> float:
    value = torch.tensor([seconds], dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value.item())


def batch(trial: Trial, calls: int) -> float:
    dist.barrier()
    trial()
    return of_slowest_rank(sum(trial() for _ in range(calls)) / calls)


def pair(trials: list[Trial], runs: int) -> tuple[float, float, float]:
    """The median seconds of ibcomm and of Gloo, and the median of the runs' ratios."""
    warm = [batch(trial, LEAST_CALLS) for trial in trials]
    calls = [min(max(int(BATCH_SECONDS / it), LEAST_CALLS), MOST_CALLS) for it in warm]
    times: list[list[float]] = [[], []]
    for run in range(runs):
        for side in (run % 2, 1 - run % 2):
            times[side].append(batch(trials[side], calls[side]))
    ratios = [gloo / ours for ours, gloo in zip(*times, strict=True)]
    return statistics.median(times[0]), statistics.median(times[1]), statistics.median(ratios)


def allreduce(data: torch.Tensor, group: dist.ProcessGroup) -> float:
    data.fill_(dist.get_rank() + 1)
    started = time.perf_counter()
    dist.all_reduce(data, group=group)
    return time.perf_counter() - started


def step(model: nn.Module, group: dist.ProcessGroup) -> Trial:
    model = DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    start = dist.get_rank() * LOCAL_BATCH
    images, labels = ddp.digits()[0][start : start + LOCAL_BATCH]

    def trial() -> float:
        started = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        return time.perf_counter() - started

    return trial


def perceptron() -> nn.Module:
    torch.manual_seed(0)
    hidden = [layer for _ in range(4) for layer in (nn.Linear(2048, 2048), nn.GELU())]
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 2048), *hidden, nn.Linear(2048, 10))


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def report(name: str, ours: float, gloo: float, ratio: float) -> None:
    times = [f"{it * 1e6:.1f} µs" if it < 1e-3 else f"{it * 1e3:.2f} ms" for it in (ours, gloo)]
    say(f"| {name} | {times[0]} | {times[1]} | {ratio:.1f}× |")


def size_name(size: int) -> str:
    power = max(power for power in range(3) if size % 1024**power == 0)
    return f"{size // 1024**power} {['B', 'KiB', 'MiB'][power]}"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("runs", type=int)
    parser.add_argument("sizes", type=int, nargs="+")
    args = parser.parse_args()
    dist.init_process_group("ibcomm")
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    ranks = dist.get_world_size()

    say(f"PyTorch {torch.__version__}, {ranks} ranks, the median of {args.runs} runs\n")
    say("| | ibcomm | Gloo | faster by |\n|---|---|---|---|")
    for size in args.sizes:
        data = torch.empty(size // 4, dtype=torch.float32)
        trials: list[Trial] = [partial(allreduce, data, group) for group in groups]
        result = pair(trials, args.runs)
        for trial in trials:
            trial()
            if not (data == ranks * (ranks + 1) // 2).all():
                raise SystemExit(f"a wrong sum at {size} bytes")
        report(f"`all_reduce`, {size_name(size)}", *result)
    for name, make in [("the example's network", ddp.network), ("a perceptron", perceptron)]:
        parameters = sum(parameter.numel() for parameter in make().parameters())
        result = pair([step(make(), group) for group in groups], args.runs)
        report(f"DDP step, {name}, {parameters:,} parameters", *result)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
