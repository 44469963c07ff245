"""Has a prefill replica compute a prompt, once the decoder has reserved pages for it. No cache passes through here."""

from collections import defaultdict
from collections.abc import Callable

from msgspec import structs

from ascend_ray.gateway.journey import Errand, Journey
from ascend_ray.gateway.replicas import Replica, Target
from ascend_ray.gateway.routing import Routing
from ascend_ray.messages import Abort, Frame, Handover, Renew, Transfer, Update

_RENEWALS_PER_LEASE = 4


class Errands:
    def __init__(self, routing: Routing, ready: Callable[[], list[Target]], timeout: float) -> None:
        self._routing, self._ready, self._timeout = routing, ready, timeout
        self._unfinished: dict[str, Errand] = {}
        self._renewed_at = 0.0

    def candidates(self, tokens: int, now: float) -> list[Target]:
        ready = self._ready()
        return [
            each for each in ready if each.replica.silence(now) < self._timeout and tokens <= each.limits.max_model_len
        ]

    def begin(self, journey: Journey, transfer: Transfer, now: float) -> None:
        assert journey.target
        export = structs.replace(transfer, doors=journey.target.doors)
        request = structs.replace(journey.continuation(), id=transfer.ticket, export=export, grammar=None)
        journey.errand = Errand(journey, request)
        self._unfinished[transfer.ticket], journey.is_seated = journey.errand, False
        self._place(journey.errand, now)

    def cancel(self, journey: Journey) -> None:
        errand, journey.errand = journey.errand, None
        if errand and self._unfinished.pop(errand.request.id, None) and errand.target:
            errand.target.replica.send(Abort([errand.request.id]))

    def conclude(self, journey: Journey, update: Update) -> None:
        """Call with the decoder's first update, to which it adds what the prefill replica found."""
        if journey.errand and update.admission and update.admission.imported:
            update.admission.cached_tokens = journey.errand.cached_tokens
            update.prompt_scores = journey.errand.prompt_scores
        self.cancel(journey)

    def on_frame(self, frame: Frame, now: float) -> None:
        for ticket in frame.seated:
            if errand := self._unfinished.get(ticket):
                errand.is_seated = True
        for update in frame.updates:
            if errand := self._unfinished.get(update.id):
                errand.prompt_scores += update.prompt_scores or []
                if update.admission:
                    errand.cached_tokens = update.admission.cached_tokens
                if update.finish_reason:
                    self._hand_over(errand, "its sender gave up" if update.finish_reason == "error" else None)
        for ticket in frame.returned:
            if errand := self._unfinished.get(ticket):
                self._place(errand, now)

    def lose(self, replica: Replica) -> list[Journey]:
        """Returns those that it was computing. None goes to another, since a second sender would repeat pieces."""
        lost = [each for each in self._unfinished.values() if each.target and each.target.replica is replica]
        for errand in lost:
            self._hand_over(errand, f"{replica} was lost")
        return [errand.journey for errand in lost if errand.is_seated]

    def renew_leases(self, now: float) -> None:
        if now - self._renewed_at < self._timeout / _RENEWALS_PER_LEASE:
            return
        self._renewed_at = now
        tickets = defaultdict(list)
        for ticket, errand in list(self._unfinished.items()):
            assert errand.target and errand.journey.target
            if errand.target.replica.silence(now) > self._timeout:
                errand.target.replica.send(Abort([ticket]))
                self._hand_over(errand, f"{errand.target.replica} is silent (--kv-transfer-timeout)")
            else:
                tickets[errand.journey.target.replica].append(ticket)
        for replica, own in tickets.items():
            replica.send(Renew(own))

    def _place(self, errand: Errand, now: float) -> None:
        request = errand.request
        if candidates := self.candidates(len(request.prompt) + len(request.generated), now):
            errand.target = self._routing.choose(candidates, request, now)
            errand.target.assign(request)
            errand.target.flush(now)
        else:
            self._hand_over(errand, "no prefill replica is ready")

    def _hand_over(self, errand: Errand, problem: str | None) -> None:
        del self._unfinished[errand.request.id]
        errand.journey.is_seated = True
        assert errand.journey.target
        errand.journey.target.replica.send(Handover(errand.request.id, problem))
