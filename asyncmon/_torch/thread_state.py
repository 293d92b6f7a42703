"""Carry torch's thread-local state from one thread to another thread or process."""

# ruff: noqa: SLF001 (torch has no public API for these)

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Self

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _python_dispatch

from asyncmon._torch.devices import active_device

_C: Any = torch._C
_AUTOCAST_DEVICES = ("cpu", "cuda", "hpu", "ipu", "mps", "mtia", "xla", "xpu")
_ATTENTION_KERNELS = ("flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable")
_BACKEND_SETTINGS = (
    "float32_matmul_precision",
    "cudnn_allow_tf32",
    "cublas_allow_fp16_accumulation",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "miopen_immediate",
    "mkldnn_enabled",
    "mkldnn_deterministic",
    "nnpack_enabled",
    "qengine",
    "blas_preferred_backend",
    "linalg_preferred_backend",
    "rocm_fa_preferred_backend",
    "sdp_priority_order",
    "math_sdp_allow_fp16_bf16_reduction",
    "deterministic_fill_uninitialized_memory",
    "graph_executor_optimize",
)
_FP32_PRECISIONS = (
    ("generic", "all"),
    *product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn")),
)


@dataclass(frozen=True)
class ThreadState:
    """How torch runs operators on a thread. It pickles if the modes do."""

    inference: bool
    grad: bool
    autocast: dict[str, tuple[bool, torch.dtype]]
    autocast_cache: bool
    function_modes: list[Any]  # The default device is one of these.
    dispatch_modes: list[Any]
    dispatch_keys: tuple[Any, ...]  # The included and the excluded set.
    accelerator: torch.device | None
    intra_op_threads: int

    @classmethod
    def capture(cls) -> Self:
        return cls(
            inference=torch.is_inference_mode_enabled(),
            grad=torch.is_grad_enabled(),
            autocast=_get_autocast(),
            autocast_cache=torch.is_autocast_cache_enabled(),
            function_modes=_get_current_function_mode_stack(),
            dispatch_modes=_python_dispatch._get_current_dispatch_mode_stack(),
            dispatch_keys=(
                _C._dispatch_tls_local_include_set(),
                _C._dispatch_tls_local_exclude_set(),
            ),
            accelerator=active_device(),
            intra_op_threads=torch.get_num_threads(),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give this state to a worker thread, and take it back, since workers are reused."""
        with ExitStack() as stack:
            # OpenMP keeps a count for each thread, so an old worker may hold a stale one.
            if torch.get_num_threads() != self.intra_op_threads:
                torch.set_num_threads(self.intra_op_threads)
            if self.accelerator is not None:
                torch.accelerator.set_device_index(self.accelerator)

            # Inference mode overwrites grad mode, so it comes first.
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))

            stack.callback(torch.clear_autocast_cache)
            stack.callback(_set_autocast, _get_autocast(), torch.is_autocast_cache_enabled())
            _set_autocast(self.autocast, self.autocast_cache)
            if any(enabled for enabled, _ in self.autocast.values()):
                # As in a real block: a block that the model opens must not empty the cache.
                torch.autocast_increment_nesting()
                stack.callback(torch.autocast_decrement_nesting)

            for mode in self.function_modes:
                _C._push_on_torch_function_stack(mode)
                stack.callback(_C._pop_torch_function_stack)
            for mode in self.dispatch_modes:
                _C._push_on_torch_dispatch_stack(mode)
                stack.callback(_C._pop_torch_dispatch_stack, getattr(mode, "_mode_key", None))

            # Last: torch asserts that the keys of modes are never set without the modes.
            if self.dispatch_keys:
                stack.enter_context(_C._ForceDispatchKeyGuard(*self.dispatch_keys))
            yield

    def __getstate__(self) -> dict[str, Any]:
        if hasattr(_C.DispatchKeySet, "__setstate__"):
            return vars(self)
        # torch 2.7 cannot pickle them. The other fields restore all but keys that were set by hand.
        return vars(self) | {"dispatch_keys": ()}


@dataclass(frozen=True)
class ProcessState:
    """The process-wide settings that change which kernels a model runs."""

    values: dict[str, Any]

    @classmethod
    def capture(cls) -> Self:
        return cls({name: setting.read() for name, setting in _settings().items()})

    def install(self) -> None:
        # Only where it differs, since torch refuses to set some even to their defaults.
        for name, setting in _settings().items():
            value = self.values[name]
            if value is not None and value != setting.read():
                setting.write(value)


@dataclass(frozen=True)
class _KernelSetting:
    getter: Callable[[], Any]
    setter: Callable[..., object]

    def read(self) -> Any:
        try:
            return self.getter()
        except RuntimeError:  # An older getter, where backends were given precisions of their own.
            return None

    def write(self, value: Any) -> None:
        if isinstance(value, tuple):
            self.setter(*value)
        else:
            self.setter(value)


def _settings() -> dict[str, _KernelSetting]:
    """The settings that this torch has. Later ones refine earlier ones."""
    mha = torch.backends.mha
    found = {
        "default_dtype": _KernelSetting(torch.get_default_dtype, torch.set_default_dtype),
        "deterministic": _KernelSetting(
            torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
        ),
        "mha": _KernelSetting(mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    }
    names = [(f"_get_{name}", f"_set_{name}") for name in _BACKEND_SETTINGS]
    names += [(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in _ATTENTION_KERNELS]
    for getter_name, setter_name in names:
        if hasattr(_C, getter_name) and hasattr(_C, setter_name):
            found[getter_name] = _KernelSetting(getattr(_C, getter_name), getattr(_C, setter_name))
    if hasattr(_C, "_get_fp32_precision_getter"):
        for backend, operator in _FP32_PRECISIONS:
            getter = partial(_C._get_fp32_precision_getter, backend, operator)
            setter = partial(_C._set_fp32_precision_setter, backend, operator)
            found[f"{backend}.{operator}"] = _KernelSetting(getter, setter)
    return found


@contextmanager
def intra_op_threads(count: int) -> Iterator[Callable[[], None]]:
    """Set torch's thread count. Each thread that took it over calls the result when it is done."""
    restore = partial(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(count)
    try:
        yield restore
    finally:
        restore()


def _get_autocast() -> dict[str, tuple[bool, torch.dtype]]:
    names = (*_AUTOCAST_DEVICES, _C._get_privateuse1_backend_name())
    return {
        name: (torch.is_autocast_enabled(name), torch.get_autocast_dtype(name))
        for name in names
        if torch.amp.is_autocast_available(name)
    }


def _set_autocast(devices: dict[str, tuple[bool, torch.dtype]], cache: bool) -> None:
    for name, (enabled, dtype) in devices.items():
        torch.set_autocast_enabled(name, enabled)
        torch.set_autocast_dtype(name, dtype)
    torch.set_autocast_cache_enabled(cache)
