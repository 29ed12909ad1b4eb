"""The `DTensor` subclass that users hold: parameters, gradients, joined batches and split outputs.

Every op on it gives one device's result. It runs on shards where it is element-wise or a rule says
how, and otherwise on gathered operands. Autograd works above this, so gradients follow.
"""

from shardwright import torch_private
from shardwright.runtime.tensor.dispatch import dispatch
from shardwright.runtime.tensor.sharded import ShardedTensor

torch_private.own_dispatch(ShardedTensor, dispatch)
