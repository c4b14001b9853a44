"""The tensors that findings and checkpoint plans tell apart."""

from netfit.memory import Role


class TensorRole(Role):
    INPUT = "input"
    PARAMETERS = "parameters"
    BUFFERS = "buffers"
    PARAMETER_GRADIENTS = "gradients of parameters"
    OPTIMIZER_STATE = "optimizer state"
    UNPACKED = "unpacked weights"
    GATHERED = "weights gathered by FSDP"
    BUCKET = "DDP's buckets"
    NCCL = "NCCL's buffers"
    SOFTMAX = "softmax output"
    LOG_SOFTMAX = "log_softmax output"
    SKIPPED = "kept by the steps that were skipped"
    LOSS_GRADIENT = "gradient of the loss"
