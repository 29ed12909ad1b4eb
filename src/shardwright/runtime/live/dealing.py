"""Deals the sequences of a batch to ranks and microbatches, by their live lengths."""

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

_WORTH_IT = 0.98  # of the fullest part's length before


def deal(lengths: Tensor, parts: Sequence[Tensor]) -> Tensor | None:
    """For each place in the batch, the sequence to put there. None where that gains too little.

    Each of `parts` has the places that are computed together. The longest sequence that is left
    goes to the shortest part that still has room.
    """
    room = [part.tolist() for part in parts if len(part)]
    before = max(int(lengths[part].sum()) for part in parts)
    open_parts = [(0, len(places), number) for number, places in enumerate(room)]
    heapq.heapify(open_parts)
    order, after = [0] * len(lengths), 0
    in_order = lengths.sort(descending=True, stable=True)
    for length, sequence in zip(*(x.tolist() for x in in_order), strict=True):
        total, size, number = heapq.heappop(open_parts)
        order[room[number].pop()], after = sequence, max(after, total + length)
        if room[number]:
            heapq.heappush(open_parts, (total + length, size, number))
    return torch.tensor(order, device="cpu") if after < _WORTH_IT * before else None
