"""Trains a small convolutional network on handwritten digits, with DistributedDataParallel.

    pip install torch scikit-learn
    torchrun --nproc-per-node 2 ddp.py [--backend gloo] [--device cuda]

The only line that knows of ibcomm is the backend's name.
"""

import argparse
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

HELD_OUT = 261
GLOBAL_BATCH = 96


def digits() -> tuple[TensorDataset, TensorDataset]:
    """The 8 x 8 images that scikit-learn ships, for training and for testing."""
    data = load_digits()
    images = torch.tensor(data.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(data.target)
    return (
        TensorDataset(images[:-HELD_OUT], labels[:-HELD_OUT]),
        TensorDataset(images[-HELD_OUT:], labels[-HELD_OUT:]),
    )


def network() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.GELU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(
    model: nn.Module, device: torch.device, epochs: int, group: dist.ProcessGroup = None
) -> Iterator[tuple[float, float]]:
    """Yields each epoch's mean loss on all ranks, and the accuracy on the held-out images."""
    training, testing = digits()
    test_images, test_labels = testing.tensors
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    sampler = DistributedSampler(training, size, rank)
    batches = DataLoader(training, max(GLOBAL_BATCH // size, 2), sampler=sampler)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        model.train()
        total = torch.zeros(1, device=device)
        for images, labels in batches:
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total, group=group)

        model.eval()
        with torch.no_grad():
            is_right = model(test_images.to(device)).argmax(1).cpu() == test_labels
        yield total.item() / (size * len(batches)), is_right.float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on handwritten digits, under torchrun.")
    parser.add_argument("--backend", default="ibcomm")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    device = torch.device(args.device)
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(args.backend)
    model = DistributedDataParallel(network().to(device))
    for epoch, (loss, accuracy) in enumerate(train(model, device, args.epochs), start=1):
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss:.6f}, accuracy {accuracy:.1%}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
