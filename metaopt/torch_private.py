"""Every use of a name that torch does not promise to keep, each with its reason."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copy
import functools
import itertools
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, ClassVar, Self, TypeVar, cast

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch._C._dynamo import eval_frame as _eval_frame
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _foreach_utils, _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

_paused_compiler = contextvars.ContextVar[Any]("paused_compiler", default=None)


def version(tensor: torch.Tensor) -> int:
    """Counts in-place edits. Nothing public tells that a gradient was changed after backward."""
    return tensor._version


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def storage_identity(tensor: torch.Tensor) -> int:
    """The same for all views of a tensor, even of one that has no address. 0 if it has none."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else 0


def offset_in_file(tensor: torch.Tensor) -> int:
    """Where a storage that `torch.load` put on the meta device lies, to read a part of it."""
    storage: Any = tensor.untyped_storage()
    return storage._checkpoint_offset  # type: ignore[no-any-return]


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether another tensor views its storage. The tensor and the storage object count for 2."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def outside_transforms() -> AbstractContextManager[Any]:
    """`torch.func` refuses a write to a tensor that its function was not given."""
    return torch._C._DisableFuncTorch()


def is_transforming() -> bool:
    """Whether a function of `torch.func`, `torch.export` or `torch.jit.trace` is under way."""
    is_traced = torch._C._is_tracing() or is_tracing_shapes()
    return is_traced or torch._C._are_functorch_transforms_active()


def starts_no_graph(function: Function, recursive: bool = True) -> Function:
    """Dynamo traces it only as a part of a caller's graph. Put it below any other decorator."""
    action = _eval_frame._FrameAction
    inside = action.SKIP if recursive else action.DEFAULT
    strategy = _eval_frame._FrameExecStrategy(action.SKIP, inside)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compiled(function: Function, recursive: bool = True) -> Function:
    """`torch.compiler.disable`, with no import of the compiler and no cost for a call."""
    vars(function)["_torchdynamo_disable"] = True
    return starts_no_graph(function, recursive)


def pausing_compiler(function: Function) -> Function:
    """Like `never_compiled`, but inside, `resuming_compiler` can undo that for the user's code."""

    @functools.wraps(function)
    def paused(*args: Any, **kwargs: Any) -> Any:
        compiler = _eval_frame.set_eval_frame(None)
        token = _paused_compiler.set(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            _paused_compiler.reset(token)
            _eval_frame.set_eval_frame(compiler)

    return cast(Function, never_compiled(paused, recursive=False))


def resuming_compiler(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call it under the `torch.compile`, if any, that the nearest `pausing_compiler` has paused."""
    if (compiler := _paused_compiler.get()) is None:
        return function(*args, **kwargs)
    is_torchs = getattr(function, "__module__", "").startswith("torch.nn.")
    needs_frame = is_torchs and getattr(getattr(function, "__self__", function), "_modules", None)
    earlier = _eval_frame.set_eval_frame(compiler)
    try:
        return _own_frame(function, args, kwargs) if needs_frame else function(*args, **kwargs)
    finally:
        _eval_frame.set_eval_frame(earlier)


def _own_frame(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Dynamo starts no graph in torch's own modules. One of several layers is worth it."""
    return function(*args, **kwargs)


def forbids_graph_breaks() -> bool:
    """While code is traced: whether under `fullgraph=True`, or for an export."""
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    return tracer is None or bool(tracer.one_graph)


# What `torch.compiler.assume_constant_result` does, with no import of the compiler.
vars(forbids_graph_breaks).update(_dynamo_marked_constant=True)


def keep_out_of_graphs(subclass: type[torch.Tensor]) -> None:
    """Dynamo then breaks the graph at each use of such a tensor."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(subclass)


def expect_other_sizes(tensor: torch.Tensor, dim: int) -> None:
    """Dynamo then makes its first graph for any size of that dimension, where it can."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def prefer_oldest_graph() -> None:
    """Of the compiled graphs that fit a call, Dynamo would take the one that it used last.

    So a checkpoint's second run could get another than its first, and save other tensors.
    """
    _eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


def with_recompile_limit(function: Function, limit: int) -> Function:
    """During its calls, Dynamo makes up to so many graphs of one piece of code."""
    return cast(Function, torch._dynamo.config.patch(recompile_limit=limit)(function))


def call_before_compiling(callback: Callable[[Any], None], enabled: bool = True) -> None:
    """Dynamo forgets its callbacks at `torch.compiler.reset`, so this may be called again."""
    from torch._dynamo.callback import callback_handler

    if enabled and callback not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(callback)
    elif not enabled and callback in callback_handler.start_callbacks:
        callback_handler.remove_start_callback(callback)


def set_active_ddp_module(module: Any) -> None:
    """Nothing public has Dynamo split graphs. Of `module` it reads only `bucket_bytes_cap`."""
    torch.nn.parallel.DistributedDataParallel._active_ddp_module = module


def is_profiling() -> bool:
    """`record_function` costs two operator calls even if no profiler listens."""
    return torch._C._autograd._profiler_enabled()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself. Nothing public gives it."""
    return tensor if tensor._base is None else tensor._base


def local_tensor(dtensor: Any) -> torch.Tensor:
    """`to_local` would go through autograd, which costs more than most uses of the result."""
    return dtensor._local_tensor  # type: ignore[no-any-return]


def dtensor_maker(kind: Any, like: Any) -> Callable[[torch.Tensor], Any]:
    """Makes DTensors of that class from local tensors, placed as `like` is.

    It does not keep `like` alive. `from_local` is slower, and makes no subclass.
    """
    spec = like._spec
    return lambda local: kind(local, spec, requires_grad=False)


def dtensor_lookalike() -> type[torch.Tensor]:
    """It has DTensor's constructor, accessors and protocol for checkpoints, and is no subclass."""
    from torch.distributed.tensor import DTensor

    names = (
        *("__new__", "device_mesh", "placements", "to_local", "redistribute"),
        *("__create_write_items__", "__create_chunk_list__", "__get_tensor_shard__"),
        "_raise_if_contains_partial_placements",
    )
    members = {name: getattr(DTensor, name) for name in names}
    return type("DTensorLookalike", (torch.Tensor,), members)


def set_local_tensor(dtensor: Any, local: torch.Tensor) -> None:
    dtensor._local_tensor = local


def strided_shard(parts: int) -> Any:
    """The placement of rows that are taken from each of `parts` runs of rows."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(0, split_factor=parts)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """What `nn.Parameter` does to a subclass, without the copy."""
    tensor._is_param = True


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that an operator edits in place. Only its schema says."""
    written = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    given = named_arguments(op, args, kwargs) if written else {}
    return tensor_leaves([given.get(name) for name in written])


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A dispatch mode gets most of an operator's arguments by position."""
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def check_data_assignments(check: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """Call `check(a, b)` before `a.data = b`, if either is a subclass, while the result is kept.

    Only `a` hears of the assignment. If `b` has no memory, the next use of `a` ends the process.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default
    library = torch.library.Library("aten", "IMPL")

    def kernel(target: torch.Tensor, source: torch.Tensor) -> Any:
        check(target, source)
        return op.decompose(target, source)

    library.impl(op, kernel, "PythonTLSSnapshot")
    return library


def saved_tensors_hooks() -> tuple[Any, Any] | None:
    """The pair in force. Only the innermost pair runs, so one that is added must call this one."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """What `register_hook` has added. Nothing public lists the hooks, or puts one first."""
    return tensor._backward_hooks or {}


def accumulation_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """The same for `register_post_accumulate_grad_hook`."""
    return tensor._post_accumulate_grad_hooks or {}


@contextlib.contextmanager
def intercepting_custom_backward(
    run: Callable[[type, Any, tuple[Any, ...]], Any],
) -> Iterator[None]:
    """Inside, autograd calls `run(function, backward, gradients)` for each custom function.

    Hooks on the nodes of a graph would miss a backward pass that is nested in another.
    """
    base: Any = torch.autograd.function.BackwardCFunction
    original = base.apply

    def apply(node: Any, *gradients: Any) -> Any:
        return run(node._forward_cls, functools.partial(original, node), gradients)

    base.apply = apply
    try:
        yield
    finally:
        base.apply = original


def surround_custom_functions(run: Callable[[type, Any, tuple[Any, ...]], Any]) -> None:
    """For good, `function.apply(*args)` calls `run(function, apply, args)`.

    No protocol tells a tensor subclass that a custom function takes it. The function by which a
    checkpoint only keeps its inputs is left out. From torch 2.14 on, so is a call through a name
    to which `function.apply` was assigned earlier.
    """
    module: Any = torch.autograd.function
    native = vars(torch._C._FunctionBase)["apply"]
    keeps_inputs = getattr(torch.utils.checkpoint, "_NoopSaveInputs", None)

    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        original = functools.partial(native.__get__(None, function), **kwargs)
        return original(*args) if function is keeps_inputs else run(function, original, args)

    is_native = vars(module.Function)["apply"] is native  # Or it is Python, and calls its base's.
    holder = module.Function if is_native else module._SingleLevelFunction
    holder.apply = classmethod(starts_no_graph(apply, recursive=False))


def is_in_custom_forward() -> bool:
    """Such a forward turns off both kinds of differentiation, where `no_grad` turns off one."""
    is_off = not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())
    return is_off and not torch.is_inference_mode_enabled()


def is_in_checkpoint() -> bool:
    """Whether a checkpoint will run this code again, or is doing so. Only its hooks show that."""
    pack = (saved_tensors_hooks() or (None,))[0]
    is_torchs = getattr(pack, "__module__", None) == torch.utils.checkpoint.__name__
    return is_torchs or position_in_backward() is not None


def keep_in_checkpoints(kind: type) -> None:
    """For good, a checkpoint keeps inputs of that class as they are, and packs none with a hook."""
    module: Any = torch.utils.checkpoint
    function = getattr(module, "_NoopSaveInputs", None)  # Later versions call no function.
    holder, name = (function, "apply") if function else (module, "_make_saved_tensor")
    original = getattr(holder, name)

    def save(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(arg, kind) for arg in args):
            return original(*args, **kwargs)
        earlier = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
        try:
            return original(*args, **kwargs)
        finally:
            torch._C._autograd._saved_tensors_hooks_set_tracing(earlier)

    setattr(holder, name, starts_no_graph(save))


def without_overrides(function: Any) -> Any:
    """A function of `torch.nn.functional` that runs its own code, also on a tensor subclass."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


@contextlib.contextmanager
def surrounding_recomputation(
    context: Callable[[], AbstractContextManager[None]],
) -> Iterator[None]:
    """Inside, a checkpoint that is not reentrant runs its forward again in that context."""
    module: Any = torch.utils.checkpoint
    original = module._recomputation_hook

    @contextlib.contextmanager
    def surrounded(*args: Any) -> Iterator[None]:
        with context(), original(*args):
            yield

    module._recomputation_hook = surrounded
    try:
        yield
    finally:
        module._recomputation_hook = original


def shape_of_output(node: Any, index: int) -> Sequence[int]:
    """Of the operation that an autograd node stands for. Only its saved fields describe that."""
    return node._input_metadata[index].shape  # type: ignore[no-any-return]


def items_of_nll_loss(node: Any, usual: int | None) -> float | None:
    """What a mean of `nll_loss` has divided by, or `None` for any other node.

    If it has the usual settings and `usual` is given, that spares a wait for the device.
    """
    if not (node.name().startswith("NllLoss") and node._saved_reduction == 1):
        return None
    is_usual = node._saved_ignore_index in (-100, 2**64 - 100) and node._saved_weight is None
    return usual if is_usual and usual is not None else float(node._saved_total_weight)


def items_of_mean(node: Any) -> int | None:
    """What a `mean` over all elements has divided by, or `None` for any other node."""
    return node._saved_self_sym_numel if node.name() == "MeanBackward0" else None


def loader_iterator_on_stack() -> Any:
    """For a sampler: the iterator of the DataLoader that asks it for an index, if one does."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_next_index":
        frame = frame.f_back
    found = frame and frame.f_locals.get("self")
    return found if isinstance(found, torch.utils.data.dataloader._BaseDataLoaderIter) else None


def index_source_of(loader_iterator: Any) -> Any:
    """Its batch sampler, or its sampler if it has none."""
    return loader_iterator._index_sampler


def batches_in_flight(loader_iterator: Any) -> int | None:
    """Those that workers were asked for and the loop has not got. `None` if they come unordered."""
    if not loader_iterator._num_workers:
        return 0
    count = loader_iterator._send_idx - loader_iterator._rcvd_idx
    return count if loader_iterator._in_order or not count else None


def ignored_by_ddp(model: torch.nn.Module) -> set[str]:
    """The names that a model asks DDP to leave alone. Libraries set it, but it has no getter."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def new_store_connection() -> dist.Store:
    """Nothing public gives the store of a process group that the user made."""
    store: Any = dist.distributed_c10d._get_default_store()
    return store.clone()  # type: ignore[no-any-return]


def surround_new_process_groups(context: Callable[[], AbstractContextManager[None]]) -> None:
    """For good, and for the user's groups too. gloo reads its interface from the environment."""
    c10d: Any = dist.distributed_c10d
    make = c10d._new_process_group_helper

    @functools.wraps(make)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        with context():
            return make(*args, **kwargs)

    c10d._new_process_group_helper = surrounded


def gloo_timeout(group: Any) -> timedelta:
    """`set_timeout` has no getter."""
    return group._get_backend(torch.device("cpu")).options._timeout  # type: ignore[no-any-return]


def abort_process_groups() -> None:
    """Aborting NCCL's communicators one by one can hang, and only this call groups the aborts."""
    dist.distributed_c10d._abort_process_group()


def process_groups() -> list[dist.ProcessGroup]:
    """All of which this rank is a member. Nothing public lists them."""
    return [each for each in dist.distributed_c10d._world.pg_map if each is not None]


def collective_counter(group: Any, device: torch.device) -> Callable[[], int]:
    """Counts those launched on the backend that serves `device`. No hook tells of a collective."""
    if device.type not in {each.type for each in group._device_types}:
        return lambda: 0
    backend = group._get_backend(torch.device(device.type))
    return backend._get_sequence_number_for_group  # type: ignore[no-any-return]


def oldest_unfinished_collective(backend: str, with_frames: bool = False) -> dict[str, Any] | None:
    """Its entry in torch's flight recorder for `"nccl"` or `"gloo"`, which waits for no device.

    Only the recorder knows of collectives whose handles others hold. Reading its entries holds the
    GIL for a tenth of a second or more, so this first looks at the counts of each process group.
    """
    name = "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace"
    if (dump := getattr(torch._C._distributed_c10d, name, None)) is None:
        return None

    def read(entries: bool, frames: bool = False) -> Any:
        options = {"includeCollectives": entries, "includeStackTraces": frames}
        return pickle.loads(dump(**options, onlyActive=frames))

    counts = read(entries=False).get("pg_status", {}).values()
    if all(c["last_enqueued_collective"] == c["last_completed_collective"] for c in counts):
        return None
    groups = set(dist.distributed_c10d._world.pg_names.values())
    unfinished: dict[str, dict[str, Any]] = {}
    for entry in read(entries=True).get("entries", ()):
        # The parts of a coalesced collective are never marked, but the entry after them is.
        if entry["retired"] or entry["state"] == "completed":
            unfinished.pop(entry["process_group"][0], None)
        elif entry["process_group"][0] in groups:
            unfinished.setdefault(entry["process_group"][0], entry)
    oldest = min(unfinished.values(), key=lambda entry: entry["record_id"], default=None)
    if oldest is None or not with_frames:
        return oldest
    entries = read(entries=True, frames=True).get("entries", ())
    return next((each for each in entries if each["record_id"] == oldest["record_id"]), None)


ASKED_BY_GRAD_SCALER = "_step_supports_amp_scaling"
"""`GradScaler.step` looks for this attribute of an optimizer, which hears of it in no other way."""


ASKED_BY_ACCELERATE = "_is_accelerate_prepared"
"""Accelerate's `prepare` looks for this one."""


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Schedulers warn about call order until this is set, and a rule never calls `step`."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def share_state_dict_hooks(outer: torch.optim.Optimizer, inner: torch.optim.Optimizer) -> None:
    """Have hooks that are registered on `outer` run when `inner` saves or loads its state."""
    for name in ("state_dict", "load_state_dict"):
        for table in (f"_optimizer_{name}_pre_hooks", f"_optimizer_{name}_post_hooks"):
            # A wrapper need not have called torch's `__init__`.
            setattr(outer, table, vars(inner).setdefault(table, getattr(outer, table)))


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """All that run before or after its `step`. Nothing public lists them."""
    own = [vars(optimizer).get(f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]
    tables = (*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks)
    return [hook for table in tables for hook in table.values()]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """torch's pytrees know the containers that other libraries register, such as model outputs."""
    return _pytree.tree_map(function, tree)


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def tensor_leaves(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


without_subclass_functions = torch._C.DisableTorchFunctionSubclass
"""Inside, no tensor subclass's `__torch_function__` is called."""

_aten = torch.ops.aten
READ_NO_VALUES = {
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like, _aten.rand_like),
    *(_aten.randn_like, _aten.new_empty, _aten.new_empty_strided, _aten.new_zeros, _aten.new_ones),
    _aten.new_full,
}
"""Operations that take only the form of a tensor. No tag says so."""

TorchDispatchMode = _python_dispatch.TorchDispatchMode
"""Nothing public sees every kernel, those of backward included."""


def is_tracing_shapes() -> bool:
    """DTensor finds the shapes of results by running operations on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def forget_meshes() -> None:
    """DTensor's caches would hand a later job the groups of an equal mesh of this one."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()


def start_fake_process_group(rank: int, world_size: int) -> None:
    """Only this import registers the backend."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def finished_collective(operation: Any, args: Sequence[Any]) -> Any:
    """What an operation of `c10d` returns, for a dispatch mode that does not run it."""
    work = torch._C._distributed_c10d.FakeWork().boxed()
    return work if len(operation._schema.returns) == 1 else (args[0], work)


def tensor_tables(module: torch.nn.Module) -> tuple[Any, Any]:
    """A module's own parameters and buffers, to swap one without running the module's hooks."""
    return module._parameters, module._buffers


def explain_missing_attribute(module: torch.nn.Module, name: str, message: str) -> None:
    """From a descriptor that is about to fail: have `Module.__getattr__` raise this message.

    Python calls that next, and drops the descriptor's own error. It looks into `_modules` last.
    """
    tables = vars(module)
    children = tables["_modules"]
    is_missing = all(name not in tables[key] for key in ("_parameters", "_buffers", "_modules"))

    class Refusing:
        def __contains__(self, _: str) -> bool:
            tables["_modules"] = children
            raise AttributeError(message)

    if is_missing and type(module).__getattr__ is torch.nn.Module.__getattr__:
        tables["_modules"] = Refusing()


def count_forward_hooks(module: torch.nn.Module) -> int:
    """Nothing public lists a module's hooks."""
    return len(module._forward_hooks) + len(module._forward_pre_hooks)


@contextlib.contextmanager
def without_forward_hooks(module: Any, is_left_out: Callable[[Any], bool]) -> Iterator[None]:
    """Inside, a module runs only its other hooks. Nothing public sets one aside."""
    tables = module._forward_pre_hooks, module._forward_hooks
    earlier = [dict(table) for table in tables]
    left_out = {key for each in earlier for key, hook in each.items() if is_left_out(hook)}
    for table, key in itertools.product(tables, left_out):
        table.pop(key, None)
    try:
        yield
    finally:
        for table, hooks in zip(tables, earlier, strict=True):
            kept = {key: hook for key, hook in hooks.items() if key in left_out or key in table}
            kept |= table
            table.clear()
            table.update(kept)


def count_hooks(module: torch.nn.Module) -> int:
    """Those of backward too."""
    backward = len(module._backward_hooks) + len(module._backward_pre_hooks)
    return count_forward_hooks(module) + backward


def copy_with_children(module: Any, replace: Callable[[Any], Any]) -> torch.nn.Module:
    """A shallow copy with other submodules. `copy.copy` alone would share their table."""
    twin = copy.copy(module)
    twin._modules = {k: m if m is None else replace(m) for k, m in module._modules.items()}
    return twin  # type: ignore[no-any-return]


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One kernel launch for many tensors."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def concatenate_chunks(tensors: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    """Row r of `out` gets the r-th run of each tensor's rows, padded with zeros, in one launch."""
    torch._chunk_cat(list(tensors), 0, len(out), out=out)


def norms(
    tensors: Sequence[torch.Tensor], dtype: torch.dtype | None = None, order: float = 2
) -> list[torch.Tensor]:
    """One kernel launch for many tensors."""
    return list(torch._foreach_norm(list(tensors), order, dtype))


def allow_in_foreach(subclass: type[torch.Tensor]) -> None:
    """`clip_grad_norm_` then hands it all gradients in one call, as it does for DTensors."""
    _foreach_utils._foreach_supported_types.append(subclass)


def scale_all(tensors: Sequence[torch.Tensor], factor: torch.Tensor | float) -> None:
    """One kernel launch for many tensors."""
    if tensors:
        torch._foreach_mul_(list(tensors), factor)


def multiply_all(tensors: Sequence[torch.Tensor], factors: Sequence[Any]) -> None:
    """One kernel launch for many tensors."""
    if tensors:
        torch._foreach_mul_(list(tensors), list(factors))


def add_all(tensors: Sequence[torch.Tensor], others: Sequence[torch.Tensor], alpha: float) -> None:
    """One kernel launch for many tensors."""
    torch._foreach_add_(list(tensors), list(others), alpha=alpha)


def lerp_all(tensors: Sequence[torch.Tensor], ends: Sequence[torch.Tensor], share: float) -> None:
    """One kernel launch for many tensors."""
    torch._foreach_lerp_(list(tensors), list(ends), share)


def fused_sgd(
    w: Sequence[torch.Tensor],
    g: Sequence[torch.Tensor],
    v: Sequence[torch.Tensor],
    momentum: float,
    dampening: float = 0.0,
    decay: float = 0.0,
    skip: torch.Tensor | None = None,
) -> None:
    """v ← momentum·v + (1 − dampening)·(g + decay·w), then w ← w − v, in one pass over memory."""
    torch._fused_sgd_(
        list(w),
        list(g),
        list(v),
        lr=1.0,
        momentum=momentum,
        dampening=dampening,
        weight_decay=decay,
        nesterov=False,
        maximize=False,
        is_first_step=False,
        found_inf=skip,
    )
    torch.autograd.graph.increment_version(w)


def new_hollow(kind: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """A contiguous `HollowTensor` of that class."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def graph_position(tensor: torch.Tensor | None = None) -> int:
    """Autograd numbers the nodes that a thread makes. That of a tensor's node, or the next one."""
    if tensor is None:
        return torch._C._autograd._get_sequence_nr()
    return tensor.grad_fn._sequence_nr()  # type: ignore[union-attr]


def position_in_backward() -> int | None:
    """The `graph_position` of the node that this thread's backward pass is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_accumulating_gradient() -> bool:
    """Whether autograd is adding to a `.grad`. It does so with the operation that a script uses."""
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def call_after_backward(callback: Callable[[], None]) -> None:
    """From a hook: call it as the outermost backward pass ends. If that fails, it is dropped.

    The engine calls back at the end of the innermost pass, such as a reentrant checkpoint's. A node
    that follows the one which started that pass asks again.
    """

    @never_compiled
    def at_end() -> None:
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        handles.extend(node.register_prehook(ask_again) for node in following)
        if not following:
            pending.pop()()

    @never_compiled
    def ask_again(_: Any) -> None:
        while handles:
            handles.pop().remove()
        call_after_backward(pending.pop())

    handles: list[Any] = []
    pending = [callback]
    torch.autograd.Variable._execution_engine.queue_callback(at_end)


def function_and_position(node: Any) -> tuple[type | None, int]:
    """The custom function that has made a node of autograd, if any, and its `graph_position`."""
    return getattr(node, "_forward_cls", None), node._sequence_nr()


@contextlib.contextmanager
def noting_tensor_hooks(note: Callable[[torch.Tensor], object]) -> Iterator[None]:
    """Inside, `note` gets each tensor that is given a hook. The graph does not list them."""
    original: Any = torch.Tensor.register_hook

    @functools.wraps(original)
    def register_hook(tensor: torch.Tensor, hook: Any) -> Any:
        note(tensor)
        return original(tensor, hook)

    torch.Tensor.register_hook = register_hook  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.Tensor.register_hook = original  # type: ignore[method-assign]


class HollowTensor(torch.Tensor):
    """Has the shape, dtype and device of another tensor, but no memory.

    `.grad` accepts nothing but a matching tensor, and only a wrapper subclass sees every
    operation on it, autograd's own included. Subclasses define `__torch_dispatch__`.
    """

    __torch_function__: ClassVar[Any] = torch._C._disabled_torch_function_impl

    def __new__(cls, like: torch.Tensor, device: torch.device | None = None) -> Self:
        return torch.Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=device or like.device,
        )


class SurroundedCall:
    """Runs `begin(args, kwargs)` before each call of a module, and what that returns after it.

    It sits where `Module.compile` puts its result. Unlike a hook or another `forward`, that place
    is outside the compiled code, and copies, TorchScript and torch's fast paths ignore it.
    """

    def __init__(self, module: torch.nn.Module, begin: Callable[[Any, Any], Any]) -> None:
        self._module, self._begin = weakref.ref(module), weakref.WeakMethod(begin)
        self._inner = vars(module).get("_compiled_call_impl")
        while isinstance(self._inner, SurroundedCall) and self._inner._begin() is None:
            self._inner = self._inner._inner
        vars(module)["_compiled_call_impl"] = self

    def restore(self) -> None:
        """Take the place back, if `Module.compile` has taken it since."""
        attributes = vars(self._module() or self)
        present = attributes.get("_compiled_call_impl", self)
        if not isinstance(present, SurroundedCall):
            self._inner, attributes["_compiled_call_impl"] = present, self

    def __bool__(self) -> bool:
        return bool(self._inner)  # PEFT asks this, to learn whether the module is compiled.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        call = module._call_impl if self._inner is None else self._inner
        if torch.compiler.is_compiling() or (begin := self._begin_now()) is None:
            return call(*args, **kwargs)
        end = begin(args, kwargs)
        try:
            return call(*args, **kwargs)
        finally:
            if end is not None:
                end()

    starts_no_graph(__call__, recursive=False)

    @never_compiled
    def _begin_now(self) -> Any:
        return self._begin()


def operators_named(is_wanted: Callable[[str], bool]) -> list[Any]:
    """The overloads that have kernels of their own. Nothing public lists the operators."""
    found = []
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        keys = ("CompositeImplicitAutograd", "BackendSelect") if is_wanted(name) else ()
        if keys and not any(
            torch._C._dispatch_has_kernel_for_dispatch_key(full_name, k) for k in keys
        ):
            space, _, name = name.partition("::")
            found.append(getattr(getattr(getattr(torch.ops, space), name), overload or "default"))
    return found


def surround_kernels(operators: Sequence[Any], run: Callable[..., Any]) -> Callable[[], None]:
    """Until the result is called, these operators call `run(operator, kernel, args, kwargs)`.

    That happens below autograd and tensor subclasses, and in compiled code too. A dispatch mode
    would slow all other operators down, and change how torch decomposes and compiles them.
    """
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    @never_compiled
    def surrounded(operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run(operator, functools.partial(operator.redispatch, keys & below), args, kwargs)

    spaces = {operator.namespace for operator in operators}
    libraries = {space: torch.library.Library(space, "IMPL") for space in spaces}
    for operator in operators:
        kernel = functools.partial(surrounded, operator)
        libraries[operator.namespace].impl(operator, kernel, "BackendSelect", with_keyset=True)
    kernels = [torch.library.get_kernel(operator, "BackendSelect") for operator in operators]

    def undo() -> None:
        _retired_kernels.append(kernels)
        for library in libraries.values():
            library._destroy()

    return undo


_retired_kernels = collections.deque[list[Any]](maxlen=8)
"""Another thread may have looked one of them up, and be waiting for the GIL to call it."""


def is_recomputing() -> bool:
    """Whether backward is running a checkpoint's forward again, outside of a compiled graph."""
    pack = (saved_tensors_hooks() or (None,))[0]
    if getattr(pack, "__qualname__", "").startswith("_recomputation_hook"):
        return True
    return is_in_custom_backward() and (torch.is_grad_enabled() or is_in_custom_forward())


def is_in_custom_backward() -> bool:
    """That of a compiled graph is one too."""
    return hasattr(torch._C._current_autograd_node(), "_forward_cls")
