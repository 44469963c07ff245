"""Where a sequence will finish soonest. Time is counted in tokens that the replica must run until then."""

import itertools

from ascend_ray.gateway.routing.replicas import DPRank
from ascend_ray.protocol.prefixes import PrefixHasher, prefix_key
from ascend_ray.protocol.requests import SequenceRequest

_SUSPICIOUS_SILENCE_S = 5.0  # such a replica may have frozen, so any other comes first
_FIRST_REPLY_GUESS = 128.0
_REPLIES_REMEMBERED = 64


class Routing:
    def __init__(self, *, round_robin: bool) -> None:
        self._round_robin = round_robin
        self._turns = itertools.count()
        self._usual_reply = _FIRST_REPLY_GUESS
        self._latest: tuple[object, list[int]] = None, []  # the choices of a request share their keys

    def learn(self, reply_tokens: int) -> None:
        self._usual_reply += (reply_tokens - self._usual_reply) / _REPLIES_REMEMBERED

    def choose(self, targets: list[DPRank], request: SequenceRequest, now: float) -> DPRank:
        if len(targets) == 1:
            return targets[0]
        turn = next(self._turns) % len(targets)
        if self._round_robin:
            return targets[turn]
        in_turn = targets[turn:] + targets[:turn]  # so that idle replicas fill their caches evenly
        return min(
            in_turn, key=lambda each: (each.replica.silence(now) > _SUSPICIOUS_SILENCE_S, self._cost(each, request))
        )

    def _cost(self, target: DPRank, request: SequenceRequest) -> float:
        uncached = len(request.prompt) + len(request.generated) - self._cached(target, request)
        if request.export:
            return target.queued_tokens + uncached
        # Each neighbour adds a token to each of its steps. On a full replica, it first waits for whole replies.
        ahead = target.waiting + (target.load >= target.limits.max_sequences)
        neighbours = target.load * min(request.sampling.max_tokens, self._usual_reply)
        return target.queued_tokens + uncached + neighbours + ahead * self._usual_reply

    def _cached(self, target: DPRank, request: SequenceRequest) -> int:
        """With recurrent state, a replica names only the pages that a snapshot follows. So the longest match counts."""
        if not target.prefixes or (request.sampling.prompt_logprobs is not None and not request.generated):
            return 0
        page_size = target.limits.page_size
        keys = self._keys(request, page_size)
        return page_size * next((pages for pages in range(len(keys), 0, -1) if keys[pages - 1] in target.prefixes), 0)

    def _keys(self, request: SequenceRequest, page_size: int) -> list[int]:
        subject = request.prompt, request.generated, request.options, request.media, page_size
        if subject != self._latest[0]:
            tokens = request.prompt + request.generated
            hashes = PrefixHasher(request, tokens, page_size)
            self._latest = subject, [prefix_key(hashes[page]) for page in range((len(tokens) - 1) // page_size)]
        return self._latest[1]
