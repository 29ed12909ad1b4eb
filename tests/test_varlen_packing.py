"""`find_packing`, against the masks that it restates."""

from itertools import pairwise, product

import numpy as np
import torch

from shardwright.runtime.attention.varlen import find_packing


def expand_packing(packing, query_count, key_count):
    """Returns the boolean mask that a packing of one row stands for."""
    mask = np.zeros((query_count, key_count), bool)
    sequences = []
    for packed, count in ((packing.queries, query_count), (packing.keys, key_count)):
        index = np.arange(count) if packed.index is None else packed.index.numpy()
        sequences.append([index[a:b] for a, b in pairwise(packed.cu_seqlens.tolist())])
    left, right = packing.window or (query_count, 0 if packing.causal else key_count)
    for rows, columns in zip(*sequences, strict=True):
        distances = np.arange(len(columns)) - np.arange(len(rows))[:, None]
        mask[np.ix_(rows, columns)] = (-left <= distances) & (distances <= right)
    return mask


def test_find_packing_is_exact_for_every_small_mask():
    query_count, key_count = 4, 4
    keys = np.arange(key_count)
    spans = [(0, 0), *((a, b) for b in range(key_count + 1) for a in range(b))]
    kinds = set()
    for query_spans in product(spans, repeat=query_count):
        starts, stops = np.array(query_spans).T
        packing = find_packing(starts[None], stops[None], key_count, torch.device("cpu"))
        if packing is not None:
            expected = (starts[:, None] <= keys) & (keys < stops[:, None])
            actual = expand_packing(packing, query_count, key_count)
            assert np.array_equal(actual, expected), query_spans
            assert min(packing.window or (0, 0)) >= 0
            kinds.add("window" if packing.window else "causal" if packing.causal else "full")
    assert kinds == {"window", "causal", "full"}
