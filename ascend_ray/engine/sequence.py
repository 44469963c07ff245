"""The engine's record of one sequence."""

import time

from ascend_ray.engine.cache.pages import hash_page, hash_salt, mark_media
from ascend_ray.protocol.outputs import Admission, FinishReason
from ascend_ray.protocol.requests import SequenceRequest


class Sequence:
    def __init__(self, request: SequenceRequest) -> None:
        self.id, self.request_id = request.id, request.request_id
        self.sampling = request.sampling
        self.choice = request.choice
        self.token_ids = request.prompt + request.generated  # those confirmed so far; the rank may be ahead
        self.prompt_len = len(request.prompt)
        self.final_len = 0 if request.export else self.prompt_len + self.sampling.max_tokens
        self.scored_len = self.prompt_len if self.sampling.prompt_logprobs is None else 1 + request.prompt_scores
        self.export, self.may_import = request.export, request.may_import
        self.audio, self.grammar = request.audio, ""  # the grammar's id
        self.media = request.media
        self.arrival_time = time.monotonic()
        self.was_admitted = False
        self.unreported_admission: Admission | None = None
        self.finished = False
        self._hashes = [hash_salt(request.options.cache_salt)]

        # These mean something only while the sequence is running.
        self.req_index = -1
        self.pages: list[int] = []
        self.published_pages = 0
        self.prefill_len = 0  # tokens known when it was admitted
        self.planned_len = 0  # the most tokens that the cache will hold once the planned steps have run
        self.tokens_due = 0  # the fewest tokens that those steps will yield
        self.awaits_cache = False  # from a prefill replica

    @property
    def wanted_len(self) -> int:
        """The known tokens that this engine must run. A prefill replica leaves the last to the decoder."""
        return len(self.token_ids) - bool(self.export)

    def page_hash(self, number: int, page_size: int) -> bytes:
        marks = mark_media(self.media, page_size) if self.media and len(self._hashes) <= number + 1 else {}
        while (page := len(self._hashes) - 1) <= number:
            tokens = self.token_ids[page * page_size : (page + 1) * page_size]
            self._hashes.append(hash_page(self._hashes[-1] + marks.get(page, b""), tokens))
        return self._hashes[number + 1]

    def accept(self, token_ids: list[int]) -> tuple[int, FinishReason | None]:
        """Append tokens until one ends the sequence. Return how many were taken, and why it ended."""
        if token_ids and self.sampling.max_tokens == 0:
            return 0, "length"
        for taken, token in enumerate(token_ids, 1):
            self.token_ids.append(token)
            if token in self.sampling.stop_token_ids:
                return taken, "stop"
            if len(self.token_ids) == self.final_len:
                return taken, "length"
        return len(token_ids), None
