"""What an Ascend card adds to a rank's start-up: the self-check, and measuring its memory."""

import contextlib
import os
from dataclasses import replace
from functools import partial

import torch
from msgspec import structs

from ascend_ray.backends.ascend import mc2
from ascend_ray.backends.ascend.backend import AscendBackend
from ascend_ray.backends.ascend.card import Card, open_card
from ascend_ray.backends.ascend.checks import trials
from ascend_ray.backends.ascend.checks.bench import Reach
from ascend_ray.backends.base import Backend
from ascend_ray.checkpoint.loader import Tracker
from ascend_ray.console import progress
from ascend_ray.errors import UserError
from ascend_ray.host import npu_cores, npu_host
from ascend_ray.parallel.cores import claim_cores
from ascend_ray.protocol.launch import Launch
from ascend_ray.protocol.limits import Limits
from ascend_ray.protocol.requests import MAX_ITEM_TOKENS
from ascend_ray.rank.planning.budget import Budget, Memory, make_budget
from ascend_ray.rank.startup import warm_up
from ascend_ray.rank.startup.phases import RankStartup
from ascend_ray.rank.step.buffers import padding_pages

_EMULATED_CACHE_BYTES = 256 << 20  # caches are zeroed, so an emulated card would otherwise take all of the host
_GRAPH_TOLERANCE = 0.1


def open_launch_card(launch: Launch) -> tuple[Card, list[str]]:
    """The vendor reads some of its variables on import, and others depend on the chip."""
    settings = launch.settings
    several = settings.parallel.enable_dbo or settings.parallel.pipeline_parallel_size > 1
    set_defaults = partial(
        npu_host.set_vendor_defaults,
        address=launch.address,
        several_communicators=several,
        in_pool=bool(launch.transfer and launch.transfer.may_use_hccl),
    )
    set_defaults(is_310p=None)
    card = open_card(settings.device.kind, launch.npu, settings.device.strict_emulation)
    if launch.transfer and card.chip == "310p":
        raise UserError("a 310P cannot be in a prefill or decode pool: its tiled cache cannot be read page by page")
    return card, set_defaults(is_310p=card.chip == "310p")


def reach_of(limits: Limits) -> Reach:
    return Reach(
        context=limits.max_model_len,
        sequences=limits.max_rows,
        tokens=limits.max_step_tokens,
        pages=1 + limits.num_pages + padding_pages(limits),
        state_slots=limits.state_slots,
    )


class CardStartup(RankStartup):
    backend: AscendBackend

    def check_operators(self) -> None:
        backend, settings = self.backend, self._settings
        wanted = self.model_spec.build(self._meta_backend(), 1, self._mesh)[1].op_specs
        with self._stopwatch.phase("self-check"):
            limits = self.budget.limits
            plan = trials.Plan(
                specs=list(wanted),
                page_size=limits.page_size,
                use_graphs=not settings.model.enforce_eager,
                reach=reach_of(limits),
            )
            self._reports = reports = list(trials.try_forms(backend, plan))
            trials.select(backend, reports)
            reports += filter(None, [trials.try_mc2(backend, plan.specs, self._mesh)])
        self.fallbacks = {report.name: report.problem for report in reports if report.problem}

    def load(self, limits: Limits, fallbacks: dict[str, str], track: Tracker = progress) -> None:
        """All ranks drop what any has dropped, since each routes and samples for itself and they must round alike."""
        trials.select(self.backend, self._reports, list(fallbacks))
        self.fallbacks = {}
        for name, problem in fallbacks.items():
            self._fall_back(name, problem, f"the fused operator {name} is replaced by a slower form")
        super().load(limits, fallbacks, track)

    def prepare_all_to_all(self) -> bool:
        wanted = self.model_spec.build(self._meta_backend(), 1, self._mesh)[1].op_specs
        step_tokens = self.budget.limits.max_step_tokens
        return mc2.reserve(self.backend.card.chip, wanted, self._mesh, step_tokens, self._notices)

    def measure(self) -> Limits:
        """Run the worst step on a small cache, and see what it leaves."""
        card, limits = self.backend.card, self.budget.limits
        with self._stopwatch.phase("memory"):
            step, pages = warm_up.worst_step(limits)
            runner = self._new_runner(structs.replace(limits, num_pages=pages, num_snapshots=0))
            card.runtime.reset_peak_memory_stats()
            resting = card.runtime.memory_allocated()
            runner.execute(step)
            warm_up.sample_most_rows(runner)
            card.runtime.synchronize()
            workspace = card.runtime.max_memory_allocated() - resting
            item_tokens = min(limits.max_model_len, MAX_ITEM_TOKENS)
            workspace += self._declared.encoder_size * item_tokens * self.backend.activation_dtype.itemsize
            del runner
            self.backend.allocate_pages(self._declared.paged_caches, 1, limits.page_size)
            self.backend.allocate_states(self._declared.state_caches, 1)
            card.runtime.empty_cache()
        free, total = card.runtime.mem_get_info()
        room = int(total * self._settings.cache.gpu_memory_utilization) - (total - free) - workspace
        self.budget = self._make_budget(free if card.is_emulated else room)
        self._require_fit()
        return self.budget.limits

    def _open_device(self, isa: str | None) -> tuple[Backend, Budget]:
        launch = self._launch
        card, notices = open_launch_card(launch)
        self._notices += notices
        if card.is_emulated:
            torch.set_num_threads(claim_cores(launch).threads)
            self._notices.append("this is an emulation on the CPU: it is slow, and shows nothing about a real NPU")
        else:
            torch.set_num_threads(1)
            visible = npu_host.visible_devices() or [0]
            device = visible[0] if launch.npu is None else launch.npu
            if self._settings.device.enable_cpu_binding and (cores := npu_cores.cores_near(device)):
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(0, cores)
        dtype = card.choose_dtype(self.model_spec.dtype, self._settings.model.dtype != "auto")
        self.model_spec, self.backend = replace(self.model_spec, dtype=dtype), AscendBackend(card, dtype)
        return self.backend, self._make_budget()

    def _meta_backend(self) -> AscendBackend:
        meta_backend = AscendBackend.meta(self.backend.card, self.backend.dtype)
        meta_backend.forms = self.backend.forms
        return meta_backend

    def _make_budget(self, measured_room: int | None = None) -> Budget:
        card = self.backend.card
        free, total = card.runtime.mem_get_info()
        memory = Memory(total, self._settings.cache.gpu_memory_utilization, is_card=True, measured_room=measured_room)
        if card.is_emulated:
            memory = replace(memory, size=free // self._launch.ranks_on_host, most_room=_EMULATED_CACHE_BYTES)
        return make_budget(self.model_spec, self._settings, self._mesh, self._meta_backend(), memory)

    def _check_graphs(self) -> None:
        if not self.runner.forward.graph_sizes:
            return
        error = trials.relative_error(*warm_up.replayed_and_eager(self.runner))
        if error > _GRAPH_TOLERANCE:
            self._fall_back("graphs", f"a replay differs from an eager step by {error:.2g}", "steps run eagerly")
            for forward in warm_up.forwards_of(self.runner):
                forward.distrust_graphs()

    def _fall_back(self, name: str, problem: str, outcome: str) -> None:
        if self._settings.device.strict_operators:
            raise UserError(f"{name} failed the self-check, and --strict-operators is set: {problem}")
        self.fallbacks[name] = problem
        self._notices.append(f"{outcome}, because {problem}; please report this with `ascend-ray doctor`")
