"""Starts an engine and its rank, in whichever process a launcher has given them."""

import gc

from ascend_ray.console import log
from ascend_ray.engine.loop import EngineLoop
from ascend_ray.errors import UserError
from ascend_ray.messages import EngineInfo, Failure, Launch
from ascend_ray.rank.startup import start_rank


def start_engine(launch: Launch) -> tuple[EngineLoop, EngineInfo] | tuple[None, Failure]:
    try:
        runner, info = start_rank(launch)
    except UserError as error:
        return None, Failure(str(error), user_error=True)
    except Exception as error:
        log.exception("The engine could not start")
        return None, Failure(f"the engine could not start: {type(error).__name__}: {error}")
    gc.freeze()  # or each full collection would pause a step to walk all of torch
    return EngineLoop(runner.execute, info.limits, prefix_caching=launch.settings.enable_prefix_caching), info
