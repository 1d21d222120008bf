"""The sum of sparse tensors, which DDP needs for `nn.Embedding(sparse=True)`."""

import math

import torch
from torch import Tensor

from .._native import Engine


def sum_sparse(engine: Engine, tensor: Tensor) -> None:
    """Gathers all ranks' entries, and adds them up. It blocks, since their number comes first."""
    mine = tensor.detach().coalesce()
    entries = torch.full([engine.size], len(mine.values()), device="cpu")
    engine.call("allgather", entries)

    def gathered(rows: Tensor) -> Tensor:
        whole = rows.new_empty([int(entries.sum()), *rows.shape[1:]])
        counts = (entries * math.prod(rows.shape[1:])).tolist()
        engine.call("allgather", rows.contiguous(), whole, counts)
        return whole

    indices, values = gathered(mine.indices().T).T, gathered(mine.values())
    # Another rank's tensor may be larger than this one.
    total = torch.sparse_coo_tensor(
        indices, values, tensor.shape, device=tensor.device, check_invariants=True
    )
    with torch.no_grad():
        tensor.copy_(total.coalesce())
