"""What a rank knows of each running sequence. The engine plans ahead of it, so the truth lives here."""

import numpy as np
from numpy.typing import NDArray

from ascend_ray.messages import Limits, Seating


class Seats:
    """Arrays by seat, so that a step's inputs are gathered without a Python loop."""

    def __init__(self, limits: Limits) -> None:
        seats = limits.max_sequences
        self.token_ids = np.zeros((seats, limits.max_model_len + 1), np.int32)
        self.length = np.zeros(seats, np.int32)
        self.cached_len = np.zeros(seats, np.int32)
        self.pages = np.zeros((seats, -(-limits.max_model_len // limits.page_size)), np.int32)
        self.position_shifts: NDArray[np.int32] | None = None  # media take fewer rotary positions than tokens
        self._page_count = [0] * seats

    def take(self, seating: Seating) -> None:
        seat, length = seating.seat, len(seating.token_ids)
        self.token_ids[seat, :length] = seating.token_ids
        self.length[seat] = length
        self.cached_len[seat] = seating.cached_len
        self._page_count[seat] = 0

    def add_pages(self, seat: int, pages: list[int]) -> None:
        start = self._page_count[seat]
        self._page_count[seat] = end = start + len(pages)
        self.pages[seat, start:end] = pages
