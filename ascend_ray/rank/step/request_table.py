"""What a rank knows of each running sequence. The engine plans ahead of it, so the truth lives here."""

import numpy as np
from numpy.typing import NDArray

from ascend_ray.protocol.limits import Limits
from ascend_ray.protocol.steps import NewRequest


class RequestTable:
    """Arrays by request index, so that a step's inputs are gathered without a Python loop."""

    def __init__(self, limits: Limits) -> None:
        req_indices = limits.max_sequences
        self.token_ids = np.zeros((req_indices, limits.max_model_len + 1), np.int32)
        self.length = np.zeros(req_indices, np.int32)
        self.cached_len = np.zeros(req_indices, np.int32)
        self.pages = np.zeros((req_indices, -(-limits.max_model_len // limits.page_size)), np.int32)
        self.position_shifts: NDArray[np.int32] | None = None  # media take fewer rotary positions than tokens
        self._page_count = [0] * req_indices

    def take(self, new_request: NewRequest) -> None:
        req_index, length = new_request.req_index, len(new_request.token_ids)
        self.token_ids[req_index, :length] = new_request.token_ids
        self.length[req_index] = length
        self.cached_len[req_index] = new_request.cached_len
        self._page_count[req_index] = 0

    def add_pages(self, req_index: int, pages: list[int]) -> None:
        start = self._page_count[req_index]
        self._page_count[req_index] = end = start + len(pages)
        self.pages[req_index, start:end] = pages
