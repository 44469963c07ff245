"""Has a prefill replica compute a prompt, once the decoder has reserved pages for it. No cache passes through here."""

from collections import defaultdict
from collections.abc import Callable

from msgspec import structs

from ascend_ray.gateway.routing.policy import Routing
from ascend_ray.gateway.routing.replicas import DPRank, Replica
from ascend_ray.gateway.routing.routed_request import RemotePrefill, RoutedRequest
from ascend_ray.protocol.commands import Abort, Handover, Renew
from ascend_ray.protocol.outputs import EngineOutputs, SequenceOutput
from ascend_ray.protocol.transfer import Transfer

_RENEWALS_PER_LEASE = 4


class RemotePrefills:
    def __init__(self, routing: Routing, ready: Callable[[], list[DPRank]], timeout: float) -> None:
        self._routing, self._ready, self._timeout = routing, ready, timeout
        self._unfinished: dict[str, RemotePrefill] = {}
        self._renewed_at = 0.0

    def candidates(self, tokens: int, now: float) -> list[DPRank]:
        ready = self._ready()
        return [
            each for each in ready if each.replica.silence(now) < self._timeout and tokens <= each.limits.max_model_len
        ]

    def begin(self, routed: RoutedRequest, transfer: Transfer, now: float) -> None:
        assert routed.target
        export = structs.replace(transfer, kv_endpoints=routed.target.kv_endpoints)
        request = structs.replace(routed.continuation(), id=transfer.transfer_id, export=export, grammar=None)
        routed.prefill = RemotePrefill(routed, request)
        self._unfinished[transfer.transfer_id], routed.is_running = routed.prefill, False
        self._place(routed.prefill, now)

    def cancel(self, routed: RoutedRequest) -> None:
        prefill, routed.prefill = routed.prefill, None
        if prefill and self._unfinished.pop(prefill.request.id, None) and prefill.target:
            prefill.target.replica.send(Abort([prefill.request.id]))

    def conclude(self, routed: RoutedRequest, output: SequenceOutput) -> None:
        """Call with the decoder's first output, to which it adds what the prefill replica found."""
        if routed.prefill and output.admission and output.admission.imported:
            output.admission.cached_tokens = routed.prefill.cached_tokens
            output.prompt_scores = routed.prefill.prompt_scores
        self.cancel(routed)

    def on_outputs(self, outputs: EngineOutputs, now: float) -> None:
        for transfer_id in outputs.admitted:
            if prefill := self._unfinished.get(transfer_id):
                prefill.is_running = True
        for output in outputs.sequences:
            if prefill := self._unfinished.get(output.id):
                prefill.prompt_scores += output.prompt_scores or []
                if output.admission:
                    prefill.cached_tokens = output.admission.cached_tokens
                if output.finish_reason:
                    self._hand_over(prefill, "its sender gave up" if output.finish_reason == "error" else None)
        for transfer_id in outputs.returned:
            if prefill := self._unfinished.get(transfer_id):
                self._place(prefill, now)

    def lose(self, replica: Replica) -> list[RoutedRequest]:
        """Returns those that it was computing. None goes to another, since a second sender would repeat pieces."""
        lost = [each for each in self._unfinished.values() if each.target and each.target.replica is replica]
        for prefill in lost:
            self._hand_over(prefill, f"{replica} was lost")
        return [prefill.routed for prefill in lost if prefill.is_running]

    def renew_leases(self, now: float) -> None:
        if now - self._renewed_at < self._timeout / _RENEWALS_PER_LEASE:
            return
        self._renewed_at = now
        transfer_ids = defaultdict(list)
        for transfer_id, prefill in list(self._unfinished.items()):
            assert prefill.target and prefill.routed.target
            if prefill.target.replica.silence(now) > self._timeout:
                prefill.target.replica.send(Abort([transfer_id]))
                self._hand_over(prefill, f"{prefill.target.replica} is silent (--kv-transfer-timeout)")
            else:
                transfer_ids[prefill.routed.target.replica].append(transfer_id)
        for replica, own in transfer_ids.items():
            replica.send(Renew(own))

    def _place(self, prefill: RemotePrefill, now: float) -> None:
        request = prefill.request
        if candidates := self.candidates(len(request.prompt) + len(request.generated), now):
            prefill.target = self._routing.choose(candidates, request, now)
            prefill.target.assign(request)
            prefill.target.flush(now)
        else:
            self._hand_over(prefill, "no prefill replica is ready")

    def _hand_over(self, prefill: RemotePrefill, problem: str | None) -> None:
        del self._unfinished[prefill.request.id]
        prefill.routed.is_running = True
        assert prefill.routed.target
        prefill.routed.target.replica.send(Handover(prefill.request.id, problem))
