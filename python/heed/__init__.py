"""heed's attention kernels for PyTorch, on CPU and CUDA tensors, with autograd."""

from heed._attention import alibi_slopes, attention
from heed._drop_in import register_transformers, scaled_dot_product_attention
from heed._linear import delta_attention, lightning_attention
from heed._neighborhood import neighborhood_attention, neighborhood_av, neighborhood_qk

__all__ = [
    "alibi_slopes",
    "attention",
    "delta_attention",
    "lightning_attention",
    "neighborhood_attention",
    "neighborhood_av",
    "neighborhood_qk",
    "register_transformers",
    "scaled_dot_product_attention",
]
