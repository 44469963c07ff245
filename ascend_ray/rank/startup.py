"""Takes a rank from settings to ready: budget, back end, weights, caches, graphs, warm-up."""

from dataclasses import replace
from pathlib import Path

from ascend_ray.backends import create_backend
from ascend_ray.backends.portable import PortableBackend
from ascend_ray.checkpoint.loader import Tracker, describe_skipped, load_random_weights, load_weights, match_tensors
from ascend_ray.console import Stopwatch, progress
from ascend_ray.errors import UserError
from ascend_ray.layers.scope import Declarations
from ascend_ray.messages import EngineInfo, Launch, Limits
from ascend_ray.parallel.cores import claim_cores
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.rank.blueprint import Blueprint
from ascend_ray.rank.budget import budget_for_host, describe_cuts
from ascend_ray.rank.runner import Runner


def start_rank(launch: Launch) -> tuple[Runner, EngineInfo]:
    """For an engine that has a single rank."""
    startup = RankStartup(launch, Mesh.of(launch))
    runner = startup.load(startup.budget.limits)
    return runner, startup.warm_up(runner)


class RankStartup:
    """The ranks of a group meet between these phases."""

    def __init__(self, launch: Launch, mesh: Mesh, isa: str | None = None) -> None:
        self._settings, self._mesh = launch.settings, mesh
        self._stopwatch = Stopwatch()
        self._notices: list[str] = []
        self.blueprint = Blueprint.read(Path(launch.folder), launch.settings)
        self.budget = budget_for_host(self.blueprint, launch.settings, mesh, launch.ranks_on_host, launch.free_bytes)
        if self.budget.problem:
            raise UserError(self.budget.problem)
        self.cores = claim_cores(launch)
        device, dtype = launch.settings.device, self.blueprint.dtype
        self.backend = create_backend(device, dtype, self.cores.threads, self._notices, isa=isa)

    def load(self, limits: Limits, track: Tracker = progress) -> Runner:
        settings, backend = self._settings, self.backend
        self.budget = replace(self.budget, limits=limits)
        self._notices += describe_cuts(settings, self.budget, self.blueprint.wanted_len)
        model, declared = self.blueprint.build(backend, limits.max_model_len, self._mesh)
        with self._stopwatch.phase("weights"):
            self._load_weights(declared, track)
        backend.allocate_pages(declared.paged_caches, limits.num_pages + 1, limits.page_size)
        states = backend.allocate_states(declared.state_caches, self.budget.state_slots)
        runner = Runner(model, declared, self._mesh, limits, states, settings)
        if not settings.enforce_eager:
            with self._stopwatch.phase("graphs"):
                runner.forward.capture_graphs()
        return runner

    def warm_up(self, runner: Runner) -> EngineInfo:
        with self._stopwatch.phase("warm-up"):
            runner.warm_up()
        return EngineInfo(
            limits=self.budget.limits,
            vocab_size=self.blueprint.config.vocab_size,
            device=self.backend.describe_device(),
            backend=self.backend.name,
            dtype=self._dtype_name,
            graph_sizes=runner.forward.graph_sizes,
            weight_bytes=self.budget.weight_bytes,
            cache_bytes=self.budget.cache_bytes,
            state_bytes=self.budget.state_bytes,
            phase_seconds=self._stopwatch.phases,
            notices=self._notices,
            links=self.backend.links.describe(),
        )

    @property
    def _dtype_name(self) -> str:
        return str(self.backend.dtype).removeprefix("torch.")

    def _load_weights(self, declared: Declarations, track: Tracker) -> None:
        """The checkpoint is checked against the whole model, of which this rank may hold only a part."""
        blueprint = self.blueprint
        model, whole = blueprint.build(PortableBackend(blueprint.dtype, "meta"), 1, Mesh())
        if self._mesh.expert_parallel and not whole.has_experts:
            self._notices.append("--enable-expert-parallel and its options are ignored: the model has no experts")
        if self._settings.load_format == "dummy":
            load_random_weights(declared.weights, track)
            return
        stored = blueprint.stored_tensors()
        if skipped := match_tensors(whole.weights, stored, model.skipped_tensors(), blueprint.folder):
            self._notices.append(describe_skipped(skipped))
        if blueprint.fp8_block:
            self._notices.append(f"the checkpoint's FP8 weights are dequantised to {self._dtype_name}")
        load_weights(declared.weights, stored, track)
