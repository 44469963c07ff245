"""NPUGraph: capture records operators without running them, and replay runs them into the same tensors."""

import contextlib
import copy
import gc
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ascend_ray.backends.emulator.device import device
from ascend_ray.backends.emulator.meta import to_meta

graph_limit = 1800  # live graphs per capturing thread; each takes at least one of a card's streams

_aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_ALLOCATING = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_UNDISPATCHED_READS = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__, Tensor.__repr__}
_HOST_TENSOR_POSITIONS = {"_npu_paged_attention_splitfuse_v2.default": 6}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.capturing: NPUGraph | None = None
        self.graphs: weakref.WeakSet[NPUGraph] = weakref.WeakSet()


_thread = _Thread()


def run_or_record(action: Callable[[], None]) -> None:
    """For device work that is not an operator."""
    if _thread.capturing is None:
        action()
    else:
        _thread.capturing._steps.append(action)


def refuse_in_capture(what: object) -> None:
    if _thread.capturing is not None:
        raise RuntimeError(f"{what} makes the host wait for the device, which is not allowed during graph capture")


@dataclass
class _Call:
    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: dict[int, Tensor]  # by position among the results; those written in place are absent

    def __call__(self) -> None:
        results = tree_leaves(self.operator(*self.args, **self.kwargs))
        for position, output in self.outputs.items():
            output.copy_(results[position])


class NPUGraph:
    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self._modes = contextlib.ExitStack()
        self._owner: weakref.WeakSet[NPUGraph] = weakref.WeakSet()
        self.reset()

    def reset(self) -> None:
        self._steps: list[Callable[[], None]] = []
        self._updatable: list[_Call] = []
        self._updated = False
        self._owner.discard(self)

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        """No memory is shared, so `pool` changes nothing, and every error mode watches this thread only."""
        if _thread.capturing is not None or self in self._owner:
            raise RuntimeError("A capture is under way on this thread, or this graph already holds one")
        if len(_thread.graphs) >= graph_limit:
            gc.collect()
        if len(_thread.graphs) >= graph_limit:
            raise RuntimeError("NPU function error: no stream is left for this graph, error code is 207008")
        _thread.capturing = self
        self._modes.enter_context(_HostReadGuard())
        self._modes.enter_context(_Recorder(self))

    def capture_end(self) -> None:
        self._modes.close()
        _thread.capturing = None
        self._owner = _thread.graphs
        self._owner.add(self)

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        if not self.auto_dispatch_capture:
            raise RuntimeError("Only a graph captured with auto_dispatch_capture=True can be updated")
        updates = cpu_update_input * len(self._updatable) if len(cpu_update_input) == 1 else cpu_update_input
        if len(updates) != len(self._updatable):
            raise RuntimeError(f"The graph has {len(self._updatable)} operators to update, not {len(updates)}")
        for call, update in zip(self._updatable, updates, strict=True):
            positions = {argument.name: i for i, argument in enumerate(call.operator._schema.arguments)}
            for name, value in update.items():  # as on a card, a name that matches nothing is ignored
                if name in call.kwargs:
                    call.kwargs[name] = copy.copy(value)
                elif name == "context_lens" and name in positions:
                    call.args[positions[name]] = value
        self._updated = True

    def replay(self) -> None:
        if self not in self._owner:
            raise RuntimeError("The graph holds no successful capture")
        if device.chip == "a2" and self._updatable and not self._updated:
            raise RuntimeError("The graph was replayed without an update: a card would wait for it forever")
        self._updated = False
        with torch.inference_mode():
            for step in self._steps:
                step()


class graph:  # the vendor's name
    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Any = None,
        stream: Any = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        if stream is not None:
            raise RuntimeError("The emulator has no streams")
        self._graph, self._pool, self._error_mode = npu_graph, pool, capture_error_mode
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        self._graph.capture_begin(self._pool, self._error_mode)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._graph.capture_end()
        if error is not None:
            self._graph.reset()


class _HostReadGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _UNDISPATCHED_READS:
            refuse_in_capture(f"Tensor.{func.__name__}")
        if func is torch.nn.functional.one_hot:  # autograd would take it apart before the recorder saw it
            with torch._C._AutoDispatchBelowAutograd():
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, target: NPUGraph) -> None:
        super().__init__()
        self._graph = target

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports torch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):  # reshape, to and their like are views only sometimes
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if _reads_on_host(func, args, kwargs):
            refuse_in_capture(func)

        result, outputs = _allocate_results(func, args, kwargs)
        if func.overloadpacket not in _ALLOCATING:
            # Aliases keep today's shapes and strides, and rebuilding the containers freezes lists.
            frozen_args, frozen_kwargs, outputs = tree_map_only(Tensor, Tensor.detach, (list(args), kwargs, outputs))
            if (position := _HOST_TENSOR_POSITIONS.get(func.__name__)) is not None:
                frozen_args[position] = frozen_args[position].clone()
            self._graph._steps.append(call := _Call(func, frozen_args, frozen_kwargs, outputs))
            if self._graph.auto_dispatch_capture and func.__name__ in _update_handlers():
                self._graph._updatable.append(call)
        return result


def _update_handlers() -> Any:
    return vars(torch)["npu"].graphs._NPU_GRAPH_OP_HANDLERS


def _is_composite(func: Any) -> bool:
    if func is _aten.one_hot.default:  # only its CPU form reads values, to check them
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return func.namespace == "aten" and has_kernel(func.name(), _COMPOSITE) and not has_kernel(func.name(), "CPU")


def _reads_on_host(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func.overloadpacket in _INDEXING:  # a mask is first turned into positions
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if func is _aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    if func is _aten.one_hot.default:
        return len(args) == 1
    return not _DATA_DEPENDENT.isdisjoint(func.tags)


def _allocate_results(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[int, Tensor]]:
    """What the operator would return, with nothing computed, and which of those tensors are new."""
    meta_args, meta_kwargs = to_meta(args), to_meta(kwargs)
    pairs = zip(tree_leaves((meta_args, meta_kwargs)), tree_leaves((args, kwargs)), strict=True)
    inputs = {id(stand_in): real for stand_in, real in pairs if isinstance(real, Tensor)}
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        meta_kwargs["device"] = torch.device("meta")

    def allocate(stand_in: Tensor) -> Tensor:
        if (written := inputs.get(id(stand_in))) is not None:
            return written if written.shape == stand_in.shape else written.resize_(stand_in.shape)
        fresh = torch.empty_strided(stand_in.shape, stand_in.stride(), dtype=stand_in.dtype)
        return fresh.fill_(torch.nan if fresh.is_floating_point() else 0)

    result = tree_map_only(Tensor, allocate, func(*meta_args, **meta_kwargs))
    old = set(map(id, inputs.values()))
    leaves = enumerate(tree_leaves(result))
    return result, {position: leaf for position, leaf in leaves if isinstance(leaf, Tensor) and id(leaf) not in old}
