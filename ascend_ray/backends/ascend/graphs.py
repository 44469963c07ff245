"""Captures steps as graphs on the card, and replays them."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ascend_ray.backends.ascend.card import Card
from ascend_ray.backends.base import Graph
from ascend_ray.backends.operands import Batch

_GRAPH_SIZES = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048]
_STREAMS = 1800  # of about 2048 on a device; a graph takes one, and two more for each communicator in it
Adjust = Callable[[NDArray[np.int32]], NDArray[np.int32]]
_Lengths = tuple[NDArray[np.int32], Adjust]


class Graphs:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._pool: Any = None
        self._replayed: Any = None  # an event at the end of the latest replay of any graph
        self._captured_lengths: list[_Lengths] | None = None

    @property
    def is_capturing(self) -> bool:
        return self._captured_lengths is not None

    def host_lengths(self, batch: Batch, adjust: Adjust = np.asarray) -> list[int]:
        """For an operator that takes its lengths from the host. A graph must give it new ones at each replay."""
        if self._captured_lengths is not None:
            self._captured_lengths.append((batch.host_lengths, adjust))
        return list(adjust(batch.host_lengths).tolist())

    def sizes(self, max_sequences: int, graphs_each: int, communicators: int, wanted: list[int] | None) -> list[int]:
        sizes = wanted or [*(size for size in _GRAPH_SIZES if size < max_sequences), max_sequences]
        most = _STREAMS // (1 + 2 * communicators)
        if communicators and self._card.chip == "310p":
            most = 2
        elif communicators and self._card.chip == "a3" and os.environ.get("HCCL_OP_EXPANSION_MODE") != "AIV":
            most = 6  # more can stall its communication
        if len(sizes) <= (most := max(1, most // graphs_each)):
            return sizes
        return [sizes[(len(sizes) - 1) * (number + 1) // most] for number in range(most)]

    def capture(self, step: Callable[[], tuple[Tensor, ...]]) -> Graph:
        runtime, graph = self._card.runtime, self._card.runtime.NPUGraph()
        self._pool = self._pool or runtime.graph_pool_handle()
        self._replayed = self._replayed or runtime.Event()
        lengths: list[_Lengths] = []
        self._captured_lengths = lengths
        try:
            with runtime.graph(graph, pool=self._pool, auto_dispatch_capture=True):
                outputs = step()
        except Exception:
            self._pool = None  # a pool dies with its last graph, which this may have been
            raise
        finally:
            self._captured_lengths = None
        return _NpuGraph(graph, outputs, lengths, self._replayed)


class _NpuGraph:
    def __init__(self, graph: Any, outputs: tuple[Tensor, ...], lengths: list[_Lengths], done: Any) -> None:
        self._graph, self._outputs, self._done = graph, outputs, done
        # One update serves all calls, unless they belong to two micro-batches or have different windows.
        keys = [(id(array), adjust) for array, adjust in lengths]
        self._lengths = dict(zip(keys, lengths, strict=True))
        self._calls = keys if len(self._lengths) > 1 else keys[:1]

    def replay(self) -> tuple[Tensor, ...]:
        if self._lengths:
            self._done.synchronize()  # or the new lengths could reach the previous replay
            now = {key: adjust(array).tolist() for key, (array, adjust) in self._lengths.items()}
            self._graph.update(cpu_update_input=[{"actual_seq_lengths_kv": now[key]} for key in self._calls])
        self._graph.replay()
        self._done.record()
        return self._outputs
