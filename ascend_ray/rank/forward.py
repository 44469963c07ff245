"""Takes a step's tokens through this rank's layers: by a captured graph if there is one, and in micro-batches."""

import bisect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_ray.config import EngineSettings
from ascend_ray.messages import Limits
from ascend_ray.models.decoder import Decoder
from ascend_ray.parallel.link import LANES
from ascend_ray.rank.batch import BatchBuffers, Ints, Shape
from ascend_ray.rank.seats import Seats

_NOBODY = np.zeros(0, np.int32)


class Forward:
    """The `size` of a step is the most tokens that any member of the gang has. All members decide by it alike."""

    def __init__(
        self, model: Decoder[Any], state: Seats, limits: Limits, settings: EngineSettings, *, overlaps: bool
    ) -> None:
        self._model, self._backend, self._state = model, model.backend, state
        self._limits, self._settings = limits, settings
        self._lanes = [BatchBuffers(self._backend, limits) for _ in range(LANES if overlaps else 1)]
        self._steps: dict[int, Callable[[], tuple[Tensor, ...]]] = {}  # what each graph was captured from
        self._graphs: dict[int, Callable[[], tuple[Tensor, ...]]] = {}
        self.graph_sizes: list[int] = []
        self._inputs = None
        if self._backend.links.previous_stage:
            shape = limits.max_step_tokens + 1, model.config.hidden_size
            self._inputs = torch.zeros(shape, dtype=self._backend.activation_dtype, device=self._backend.device)
        self._finish_sending: Callable[[], object] = lambda: None

    def capture_graphs(self) -> list[str]:
        """Returns a notice for the sizes that the device could not capture. Their batches take the next size."""

        def decode(shapes: list[Shape], size: int) -> tuple[Tensor, ...]:
            hidden = self._run_model(shapes, size)
            return (hidden,) if self._backend.links.next_stage else (hidden, self._model.logits(hidden))

        failures = {}
        # The largest first: the others then fit in its memory, and it can stand in for any that fails.
        for size in reversed(self._backend.graph_sizes(self._limits.max_sequences)):
            shapes = self._fill(_NOBODY, _NOBODY, size, is_decode=True, for_graph=True)
            widest = [shape._replace(pages=self._lanes[0].max_pages) for shape in shapes]
            self._steps[size] = partial(decode, widest, size)
            try:
                self._graphs[size] = self._backend.capture(self._steps[size]).replay
            except RuntimeError as error:
                failures[size] = " ".join(str(error).split())[:300]
        self.graph_sizes = sorted(self._graphs)
        sizes = ", ".join(map(str, sorted(failures)))
        return [f"no graph for batches of {sizes}: {failures[max(failures)]}"] if failures else []

    def distrust_graphs(self) -> None:
        """Run their steps eagerly, but at the same padded sizes, which other ranks' graphs expect."""
        self._graphs = self._steps

    def repeat_eagerly(self, tokens: int) -> Tensor:
        """The hidden states of the latest decode step, whose inputs are still in place, without its graph."""
        return self._steps[self.graph_sizes[bisect.bisect_left(self.graph_sizes, tokens)]]()[0]

    def run(
        self, seats: Ints, counts: Ints, gang_tokens: int = 0, gang_prefills: bool = False, fed: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The hidden states and, if a graph made them, their logits. Either may end with padding rows.

        `fed` holds a decode step's tokens, if they have not reached the host yet.
        """
        links, tokens = self._backend.links, sum(counts.tolist())
        if tokens and links.previous_stage and self._inputs is not None:
            links.previous_stage.receive(self._inputs[:tokens])

        size, is_decode = max(tokens, gang_tokens), tokens == len(seats) and not gang_prefills
        bucket = bisect.bisect_left(self.graph_sizes, size)
        if for_graph := is_decode and bucket < len(self.graph_sizes):
            size = self.graph_sizes[bucket]
        shapes = self._fill(seats, counts, size, is_decode, for_graph)
        if fed is not None:
            for buffers, part in zip(self._lanes, fed.split(-(-size // 2)) if shapes[1:] else [fed], strict=False):
                buffers.feed(part)
        hidden, *logits = self._graphs[size]() if for_graph else (self._run_model(shapes, size),)

        if tokens and links.next_stage:
            self._finish_sending()
            self._finish_sending = links.next_stage.send(hidden[:tokens])
        return hidden, logits[0] if logits else None

    def _fill(self, seats: Ints, counts: Ints, size: int, is_decode: bool, for_graph: bool) -> list[Shape]:
        """An empty batch gets a padding row, because its rank must still serve the other members' tokens."""
        settings = self._settings
        threshold = settings.dbo_decode_token_threshold if is_decode else settings.dbo_prefill_token_threshold
        if len(self._lanes) == 1 or size < threshold:
            return [self._lanes[0].fill(self._state, seats, counts, size if for_graph else 1)]
        # A prompt may straddle the cut: the first micro-batch is always at least as far through the layers.
        half = -(-size // 2)
        first = np.clip(half - (counts.cumsum(dtype=np.int32) - counts), 0, counts)
        padded, in_first, in_second = half if for_graph else 1, first > 0, first < counts
        return [
            self._lanes[0].fill(self._state, seats[in_first], first[in_first], padded),
            self._lanes[1].fill(self._state, seats[in_second], (counts - first)[in_second], padded, first[in_second]),
        ]

    def _run_model(self, shapes: list[Shape], size: int) -> Tensor:
        is_split, lane_size = len(shapes) > 1, -(-size // len(shapes))
        batches, inputs = [], []
        for lane, shape in enumerate(shapes):
            batches.append(self._lanes[lane].view(shape, lane_size, lane if is_split else None))
            inputs.append(None if self._inputs is None else self._inputs[lane * lane_size :][: shape.tokens])
        outputs = self._model(batches, inputs)
        if not is_split:
            return outputs[0]
        joined = self._backend.empty(sum(map(len, outputs)), outputs[0].shape[1], like=outputs[0])
        self._backend.call(lambda out, *parts: torch.cat(parts, out=out), joined, *outputs)
        return joined
