"""A self-attention layer that `PairwiseParallel` splits by heads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.errors import ShardingError


class TensorParallelMultiheadAttention(nn.Module):
    """Batch-first self-attention with a fused `qkv` and a `proj`; an ordinary module until sharded.

    `add_bias_kv` gives both layers biases. Heads need not divide by `tp_size`, so it is unused.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        *,
        add_bias_kv: bool = False,
        tp_size: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_heads < 1 or embed_dim % num_heads:
            raise ShardingError(f"embed_dim={embed_dim} does not divide into {num_heads} heads.")
        self.num_heads, self.dropout = num_heads, dropout
        self.qkv = nn.Linear(embed_dim, 3 * embed_dim, add_bias_kv, device, dtype)
        self.proj = nn.Linear(embed_dim, embed_dim, add_bias_kv, device, dtype)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if key is not query or value is not query:
            raise ShardingError("This is self-attention: pass one tensor three times.")
        # Heads outermost, so that a plain split of the weight's rows gives each rank whole heads.
        heads = self.qkv(query).unflatten(-1, (self.num_heads, 3, -1)).transpose(-4, -3)
        q, k, v = heads.unbind(-2)
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training)
        return self.proj(out.transpose(-3, -2).flatten(-2))
