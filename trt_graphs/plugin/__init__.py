"""The CUDA kernel for mask packing, as a TensorRT plugin. `torch_ops` has it as a PyTorch op, and needs PyTorch."""

from ._layer import pack_mask

__all__ = ["pack_mask"]
