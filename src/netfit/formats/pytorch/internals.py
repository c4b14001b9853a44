"""Every private name of PyTorch's that netfit relies on. A release that lacks one is refused with one message."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from netfit.errors import NetfitError

CHECKED_RELEASES = "2.6 to 2.14"


def unsupported(problem: str) -> NetfitError:
    """The refusal for a release of PyTorch that has changed underneath netfit."""
    return NetfitError(
        f"PyTorch {torch.__version__} cannot be traced: {problem}. netfit knows PyTorch {CHECKED_RELEASES}; "
        "install one of those, or a newer netfit"
    )


def _find(path: str) -> Any:
    """What `module:attribute.attribute` names."""
    module, _, names = path.partition(":")
    try:
        return reduce(getattr, names.split(".") if names else (), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise unsupported(f"it has no {path.replace(':', '.')}") from error


# Tensors, storages and devices.
TensorBase: Any = _find("torch:_C.TensorBase")
storage_id: Callable[[Tensor], int] = _find("torch:_C._storage_address")
"""The same for every view of one storage, and for `id_of_storage`."""
has_storage: Callable[[Tensor], bool] = _find("torch:_C._has_storage")
swap_contents: Callable[[Tensor, Tensor], None] = _find("torch:_C._swap_tensor_impl")
parse_to: Callable[..., tuple[Any, Any, bool, Any]] = _find("torch:_C._nn._parse_to")
"""The device, type, `non_blocking` and memory format among the arguments of `Tensor.to`."""
suggest_memory_format: Callable[[Tensor], torch.memory_format] = _find("torch._prims_common:suggest_memory_format")
factories: Callable[[], set[Any]] = _find("torch.utils._device:_device_constructors")
"""The functions that follow `torch.set_default_device`. The first call fixes the set."""
_is_meta = TensorBase.is_meta.__get__
_without_overrides = _find("torch:_C.DisableTorchFunction")
_function_modes = _find("torch.overrides:_get_current_function_mode_stack")
_DEFAULTS = _find("torch.utils._device")


def is_traced(tensor: Tensor) -> bool:
    """Whether a tensor has no memory behind it, whatever device it claims."""
    with _without_overrides():
        return bool(_is_meta(tensor))


def is_wrapper(kind: type) -> bool:
    """Whether tensors of a class only wrap others, as a DTensor wraps its rank's share."""
    return hasattr(kind, "__tensor_flatten__")


def unwrapped(tensor: Any) -> Tensor:
    """The first tensor inside a wrapper, or the tensor itself."""
    while is_wrapper(type(tensor)):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor  # type: ignore[no-any-return]


def id_of_storage(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def default_device() -> torch.device | None:
    """What `with torch.device(...)` or `torch.set_default_device` has chosen."""
    modes = (mode for mode in reversed(_function_modes()) if isinstance(mode, _DEFAULTS.DeviceContext))
    device: torch.device | None = next((mode.device for mode in modes), _DEFAULTS.CURRENT_DEVICE)
    return device


def version_of(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return int(tensor._version)


def is_view(tensor: Tensor) -> bool:
    return bool(tensor._is_view())


# Nested containers.
tree_leaves: Callable[[Any], list[Any]] = _find("torch.utils._pytree:tree_leaves")
tree_map_only: Callable[[type, Callable[[Any], Any], Any], Any] = _find("torch.utils._pytree:tree_map_only")

# Autograd.
current_node: Callable[[], Any] = _find("torch:_C._current_autograd_node")
"""The node whose backward is running; None outside a backward pass."""
next_node_number: Callable[[], int] = _find("torch:_C._autograd._get_sequence_nr")


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


attention_priority: Callable[[], list[int]] = _find("torch:_C._get_sdp_priority_order")


def onednn_narrow_types() -> set[torch.dtype]:
    """The 16-bit types that oneDNN has kernels for on this machine's processor."""
    names = {torch.bfloat16: "bf16", torch.float16: "fp16"} if torch.backends.mkldnn.is_available() else {}  # type: ignore[no-untyped-call]
    return {dtype for dtype, name in names.items() if _find(f"torch:ops.mkldnn._is_mkldnn_{name}_supported")()}


# Modules and optimizers.
BatchNorm: Any = _find("torch.nn.modules.batchnorm:_BatchNorm")
"""The base of every kind of batch norm."""


def submodules(module: nn.Module) -> dict[str, Any]:
    """By name and in order, a child that stands twice included."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


# The dispatcher.
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")

SPARE_KEY_NAME = "TESTING_ONLY_GenericMode"
"""A dispatch key above autograd, which PyTorch keeps for experiments."""
SPARE_KEY = _find("torch:_C._dispatch_key_parse")(SPARE_KEY_NAME)

# `vmap` of an autograd function, with which transformers builds some masks, has a dispatcher of its own.
_find("torch._functorch.autograd_function:custom_function_call").fallthrough(SPARE_KEY)

_COMPOSITE = _find("torch:_C.DispatchKey.CompositeImplicitAutograd")
_FAKE_SLOT = _find("torch:_C._TorchDispatchModeKey.FAKE")
_mode_in = _find("torch:_C._get_dispatch_mode")
_including = _find("torch:_C._IncludeDispatchKeyGuard")
_lifts_on_host = _find("torch:_C._only_lift_cpu_tensors")
_lift_on_host = _find("torch:_C._set_only_lift_cpu_tensors")

without_modes: Callable[[], AbstractContextManager[Any]] = _find("torch.utils._python_dispatch:_disable_current_modes")
"""Inside, operators run as they would if nothing were traced."""


class Interceptor(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees every operator below autograd."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, so spare each operator the wrapper that hides it from the compiler."""
        return False


class DeviceInterceptor(Interceptor):  # type: ignore[no-untyped-call]
    """Takes the place of PyTorch's mode for fake tensors, for which it starts no CUDA (`device_lazy_init`)."""

    def __init__(self) -> None:
        super().__init__()
        self._mode_key = _FAKE_SLOT

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True


def device_interceptor() -> Any:
    """This thread's, unless it is handling an operator now, or PyTorch's own fake tensors have taken its place."""
    mode = _mode_in(_FAKE_SLOT)
    return mode if isinstance(mode, DeviceInterceptor) else None


@contextmanager
def dispatching_everything() -> Iterator[None]:
    """Switch on the spare key, and make `torch.tensor(data, device=...)` a tensor on the host and a copy."""
    before = _lifts_on_host()
    _lift_on_host(True)
    try:
        with _including(SPARE_KEY):
            yield
    finally:
        _lift_on_host(before)


def is_composite(operator: Any) -> bool:
    """Whether autograd takes it apart into other operators."""
    return bool(operator.namespace == "aten" and operator.has_kernel_for_dispatch_key(_COMPOSITE))


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that an operator writes to."""
    arguments = enumerate(operator._schema.arguments)
    return [(position, each.name) for position, each in arguments if each.alias_info and each.alias_info.is_write]


# What the pretend device stands in for, as an owner and the name of its attribute.
MAKE_SUBCLASS = Tensor, "_make_subclass"
GROUP_BY_DEVICE = _find("torch:_C"), "_group_tensors_by_device_and_dtype"
REBUILD_TENSOR = _find("torch._utils"), "_rebuild_tensor"
CUDA_STARTED = torch.cuda, "_initialized"
CUDA_STARTERS = "_lazy_init", "_lazy_call"

for _owner, _name in (MAKE_SUBCLASS, GROUP_BY_DEVICE, REBUILD_TENSOR, CUDA_STARTED):
    if not hasattr(_owner, _name):
        raise unsupported(f"it has no {_owner.__name__}.{_name}")
