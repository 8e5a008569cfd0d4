"""Every use of PyTorch's and Triton's private APIs, so that a release which moves one breaks only this file.

tools/check_private.py keeps them here, and tests/runtime/test_private.py names those that have moved. Most
are plain aliases, which cost a call nothing and which Dynamo traces as it does the originals.

Two uses cannot be here: `KeepsDtypes` overrides `Module._apply` and `Module._load_from_state_dict`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._decomp
import torch._functorch.pyfunctorch
import torch.utils.checkpoint
import triton
from torch.utils import _python_dispatch, _pytree
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import shared_memory_descriptor

# Which modes, transforms and profilers are active in this thread.
dispatch_mode_count = torch._C._len_torch_dispatch_stack
function_mode_count = torch._C._len_torch_function_stack
is_function_mode_on = torch._C._is_torch_function_mode_enabled
is_functorch_on = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
is_profiling = torch.autograd._profiler_enabled
is_autocast_on = torch._C._is_any_autocast_enabled


def is_forward_ad_on() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


# Changing them for this thread alone.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_top_dispatch_mode = _python_dispatch._pop_mode_temporarily
without_top_function_mode = torch.overrides._pop_mode_temporarily
without_functorch = torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack
without_autocast = torch._C._DisableAutocast
dispatch_key_getters = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
with_dispatch_keys = torch._C._ForceDispatchKeyGuard


@contextmanager
def with_dispatch_mode(mode: Any) -> Iterator[None]:
    """A plain `with mode:` would also set flags that all threads share."""
    _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        _python_dispatch._pop_mode()


# Their public forms take microseconds. A CPU build of PyTorch has none of them.
current_device_index: Any = getattr(torch._C, "_cuda_getDevice", None)
is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

# Tensors and modules. The three strings are keys of `vars(module)`, which is far quicker than `getattr`.
is_zero_tensor = torch.Tensor._is_zerotensor
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
StopRecomputation = torch.utils.checkpoint._StopRecomputationError
MODULE_CONTENTS = SUBMODULES, PARAMETERS, _ = "_modules", "_parameters", "_buffers"
_GLOBAL = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks


def was_written(tensor: torch.Tensor) -> bool:
    """Whether any operation has changed it in place."""
    return tensor._version > 0


def own_tensors(module: torch.nn.Module) -> dict[str, Any]:
    """Its buffers and parameters by name, without its submodules'."""
    return module._buffers | module._parameters


def forward_hooks(module: torch.nn.Module) -> dict[int, Callable[..., Any]]:
    """The hooks and pre-hooks that a call of `module` runs, by their handles' ids, which are never reused."""
    return {**_GLOBAL[0], **_GLOBAL[1], **module._forward_hooks, **module._forward_pre_hooks}


# Matmuls: the first two for the CPU twins, and all but the second as the benchmarks' peers.
int_mm, weight_int8pack_mm = torch._int_mm, torch._weight_int8pack_mm
scaled_mm, addmm_activation = torch._scaled_mm, torch._addmm_activation

# The ATen operations that the tracer meets.
OPERATION_TYPES = torch._ops.OpOverload, torch._ops.OpOverloadPacket
is_any_true, read_scalar = torch.ops.aten._is_any_true.default, torch.ops.aten._local_scalar_dense.default
PRELU, UNSAFE_VIEW, TO_COPY = "_prelu_kernel", "_unsafe_view", "_to_copy"
get_decompositions = torch._decomp.get_decompositions


def composite_of(operation: torch._ops.OpOverload) -> Callable[..., Any] | None:
    """The function that runs it as other operations, unless it has a CPU kernel of its own."""
    return None if operation.has_kernel_for_dispatch_key(torch.DispatchKey.CPU) else operation.decompose


# Importing Dynamo takes a second. Unlike `torch.compiler.disable`, this waits for the first call to do so.
disable_dynamo = torch._disable_dynamo


def assume_constant_result(fn: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    fn._dynamo_marked_constant = True
    return fn


def import_comptime() -> Any:
    """`comptime(callback)` makes Dynamo call `callback(context)` as it traces that line."""
    from torch._dynamo.comptime import comptime

    return comptime


# Triton's compiler.
GPUTarget = triton.backends.compiler.GPUTarget
mangle_type, MockTensor = triton.runtime.jit.mangle_type, triton.MockTensor
# Releases after 3.6 keep every @triton.jit function here for good, by "module:qualname".
jit_registry = getattr(triton.runtime.jit, "_triton_jit_function_registry", {})
reinterpret = getattr(shared_memory_descriptor, "reinterpret", None) or shared_memory_descriptor._reinterpret


def compile_kernel(kernel: Any, types: Any, constants: Any, hints: Any, target: Any, options: Any) -> Any:
    """The CompiledKernel of a Triton or Gluon function. `constants` and `hints` are by argument path."""
    source_type = GluonASTSource if kernel.is_gluon() else triton.compiler.ASTSource
    return triton.compile(source_type(kernel, types, constants, hints), target=target, options=options)


def load_kernel(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Load it on the current GPU. Launch it with `run(x, y, z, stream, *handles, *arguments)`.

    Returns `run` and `handles`, whose Nones stand for Triton's launch metadata and its two launch hooks.
    """
    compiled._init_handles()
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


def start_driver() -> Any:
    """Triton's driver, which starts CUDA, and so must be started before a fork."""
    return triton.runtime.driver.active


def build_launcher(compiled: Any) -> None:
    """Fill the cache on disk with its launcher, which some releases compile from C for each kernel."""
    start_driver().launcher_cls(compiled.src, compiled.metadata)
