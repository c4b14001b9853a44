"""The kinds of buffer that kernels take for themselves. This imports no PyTorch."""

from netfit.memory.trace import Role


class KernelRole(Role):
    """Scratch memory, and what fused kernels keep for the backward pass."""

    COPY = "contiguous copy"
    REORDERED = "convolution reorder buffer"
    PACKED = "packed matrix blocks"
    COLUMNS = "column buffer"
    CUDNN_WORKSPACE = "cuDNN workspace"
    CUDNN_SEARCH = "cuDNN benchmark's workspace"
    ATTENTION_ACCUMULATOR = "attention accumulator"
    ATTENTION_MATRIX = "attention matrix"
    EXPANDED_HEADS = "key and value gradients by query head"
    RECURRENT_WORKSPACE = "recurrent workspace"
    RESERVE = "reserve for the backward pass"
