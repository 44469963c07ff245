"""Everything about a start that can be checked without a port, the network or a weight."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ascend_ray.checkpoint.source import find_config
from ascend_ray.config import options
from ascend_ray.config.commands import PlanSettings
from ascend_ray.config.server import ServerSettings
from ascend_ray.config.topology import Pool, ServedModel, count_ranks, served_models
from ascend_ray.config.verdicts import Verdict
from ascend_ray.console import log
from ascend_ray.errors import UserError
from ascend_ray.gateway.parsing import check_parser_names
from ascend_ray.gateway.text.generation_config import read_sampling_defaults

if TYPE_CHECKING:
    from ascend_ray.rank.planning.plan import Plan

# How whoever finds that an option, or a key of it, has no effect says so.
_NOTICE = re.compile(r"--([\w-]+)(?:: (\S+))? (?:is ignored(?::|, since)? (.*)|(needs .*), and is ignored)", re.DOTALL)


@dataclass
class DryRun:
    values: dict[str, Any]
    verdicts: list[Verdict]
    problems: list[str]  # why it would not start
    notices: list[str] = field(default_factory=list)
    settings: ServerSettings | None = None
    models: list[ServedModel] = field(default_factory=list)
    plans: dict[str, "Plan"] = field(default_factory=dict)  # by model and pool
    unchecked: list[str] = field(default_factory=list)


def check_options(given: Mapping[str, Any]) -> DryRun:
    """Each option by itself, all of them if need be; then, if none is refused, whether they go together."""
    values, verdicts = options.judge(ServerSettings, given, as_flags=True)
    result = DryRun(values, verdicts, [each.detail for each in verdicts if each.outcome == "refused"])
    with _recording(result):
        check_parser_names(values.get("tool_call_parser"), None)
    with _recording(result):
        check_parser_names(None, values.get("reasoning_parser"))
    with _recording(result):
        read_sampling_defaults(values.get("override_generation_config") or {}, "--override-generation-config")
    if not result.problems:
        with _recording(result):
            result.settings = options.build(ServerSettings, values, as_flags=True)
            result.models = served_models(result.settings)
            for frontend in (model.settings.frontend for model in result.models[1:]):
                check_parser_names(frontend.tool_call_parser, frontend.reasoning_parser)
                read_sampling_defaults(frontend.override_generation_config or {})
    return result


def check_models(result: DryRun) -> None:
    """Architecture, quantisation and fit, for those whose config.json is on this host."""
    for model in result.models:
        with _recording(result):
            if folder := find_config(model.settings):
                for pool in model.pools:
                    _check_pool(result, model, pool, folder)
            else:
                result.unchecked.append(
                    f"{model.settings.model.name} has no config.json on this host, so only the options were judged"
                )


def _check_pool(result: DryRun, model: ServedModel, pool: Pool, folder: Path) -> None:
    from ascend_ray.rank.planning.plan import plan_replica, weights_per_rank  # imports torch

    label = model.names[0] if pool.role == "both" else f"the {pool.role} pool of {model.names[0]}"
    settings = PlanSettings.from_flat(**pool.settings.flat() | {"load_format": "dummy"})
    if (speculation := settings.speculation) and speculation.model:
        if drafter := find_config(settings, speculation.model):
            drafting = (settings.model.speculative_config or {}) | {"model": str(drafter)}
        else:
            drafting = {}
            result.unchecked.append(f"the drafter {speculation.model} has no config.json on this host, and is left out")
        settings = settings.replace(speculative_config=drafting)
    if settings.parallel.ray_address:
        weights_per_rank(folder, settings)
        result.unchecked.append(f"{label} can be divided so; `ascend-ray plan --device` says if it fits the cluster")
        return
    ranks_on_host = max(1, model.node.num_ranks) if model.node else count_ranks(result.models, at_most=True)
    plan = plan_replica(folder, settings, ranks_on_host)
    if plan.problem:
        raise UserError(f"{label} does not fit: {plan.problem}")
    result.plans[label] = plan
    result.notices += [notice for notice in plan.notices if notice not in result.notices]


@contextmanager
def _recording(result: DryRun) -> Iterator[None]:
    """What would be logged or raised goes into `result`, and to the option that it names."""

    def record(line: logging.LogRecord) -> bool:
        found = _NOTICE.fullmatch(text := line.getMessage())
        is_noted = found and _revise(
            result, Verdict(options.name_of(found[1]), "ignored", found[3] or found[4], found[2] or "")
        )
        if not is_noted and text not in result.notices:
            result.notices.append(text)
        return False

    log.addFilter(record)
    try:
        yield
    except UserError as error:
        result.problems.append(problem := str(error))
        if flag := re.match(r"--[\w-]+", problem):
            _revise(result, Verdict(options.name_of(flag[0]), "refused", problem))
    finally:
        log.removeFilter(record)


def _revise(result: DryRun, new: Verdict) -> bool:
    """False if that option was not given."""
    for place, old in enumerate(result.verdicts):
        if (old.name, old.key) == (new.name, ""):
            if new not in result.verdicts:
                result.verdicts[place : place + 1] = [old, new] if new.key else [new]
            return True
    return False
