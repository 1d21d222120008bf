"""Contiguous stand-ins for tensors that the library cannot use as they are."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and not tensor.requires_grad
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and not tensor.is_conj()
    )


def overlap(one: Tensor, other: Tensor) -> bool:
    """Of plain tensors."""
    start, other_start = one.data_ptr(), other.data_ptr()
    return bool(start < other_start + other.nbytes and other_start < start + one.nbytes)


def readable(tensor: Tensor) -> Tensor:
    """The tensor's own memory if that will do, or else a copy. A sparse one is left to be refused."""
    if is_plain(tensor) or tensor.layout is not torch.strided:
        return tensor
    tensor = tensor.detach()
    return tensor if is_plain(tensor) else _like(tensor).copy_(tensor)


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _like(tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    shape = tensor.shape if shape is None else shape
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)


class Outputs:
    """A call's results, and the copies that bring them there once it has ended."""

    __slots__ = ("copies", "tensors")

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.copies: list[tuple[Tensor, Tensor]] = []

    def updated(self, tensor: Tensor, source: Tensor | None = None) -> Tensor:
        """Memory for a call in place, which starts with the tensor's values or is `source`."""
        source = readable(tensor) if source is None else source
        self.tensors.append(tensor)
        if source is not tensor and not (
            is_plain(tensor.detach()) and source.data_ptr() == tensor.data_ptr()
        ):
            self.copies.append((tensor, source))
        return source

    def written(self, tensor: Tensor, apart_from: Tensor | None = None) -> Tensor:
        """Memory for an output."""
        if tensor.layout is not torch.strided:
            return tensor
        own = tensor if is_plain(tensor) else tensor.detach()
        will_do = is_plain(own) and not (apart_from is not None and overlap(own, apart_from))
        return self.updated(tensor, own if will_do else _like(tensor))

    def parts(self, tensors: Sequence[Tensor]) -> Tensor:
        """Memory for an output whose parts go to `tensors`."""
        counts = [tensor.numel() for tensor in tensors]
        whole = _like(tensors[0], [sum(counts)])
        self.tensors += tensors
        self.copies += [(to, part.view(to.shape)) for to, part in zip(tensors, whole.split(counts))]
        return whole

    def deliver(self) -> None:
        # That mode may write to any tensor, whichever mode made it.
        with torch.inference_mode():
            for to, source in self.copies:
                to.copy_(source)

    def deliver_for_any_stream(self) -> None:
        self.deliver()
        for device in {to.device for to, _ in self.copies if to.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
