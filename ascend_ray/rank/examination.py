"""The checks of `ascend-ray doctor` that need a device: every operator, and a collective."""

import multiprocessing
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from ascend_ray import host, npu_host
from ascend_ray.backends import create_backend, needs
from ascend_ray.backends.ascend import self_check
from ascend_ray.backends.ascend.backend import AscendBackend
from ascend_ray.backends.ascend.card import is_ascend
from ascend_ray.backends.ascend.hccl import HcclLink
from ascend_ray.backends.ascend.self_check import OperatorReport
from ascend_ray.backends.base import Backend
from ascend_ray.backends.operands import RoutingRule
from ascend_ray.config.engine import EngineSettings
from ascend_ray.errors import EngineError
from ascend_ray.messages import Launch
from ascend_ray.parallel.link import Meeting
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.rank.blueprint import Blueprint
from ascend_ray.rank.card_startup import open_launch_card

__all__ = ["OperatorReport", "examine_operators", "try_collective"]

_COLLECTIVE_TIMEOUT_S = 120.0
# One of each kind, at the sizes of Qwen3-Next and DeepSeek.
_USUAL_NEEDS: list[needs.Need] = [
    needs.Norm(2048),
    needs.Mlp(2048, 512),
    needs.Heads(4, 1, 128, 128),
    needs.Heads(4, 1, 256, 64),
    needs.Latent(16, 512, 64, None),
    needs.Latent(16, 512, 64, 64),
    needs.Index(64, 128, 64, 64),
    needs.Delta(4, 128, 8, 128),
    needs.Mixture(RoutingRule(experts=512, top_k=10, renormalise=True), 2048, 128, has_remote_experts=True),
    needs.Draw(32000),
]


def examine_operators(settings: EngineSettings, folder: Path | None) -> tuple[str, list[OperatorReport]]:
    blueprint = Blueprint.read(folder, settings) if folder else None
    dtype = (
        blueprint.dtype
        if blueprint
        else torch.float16
        if settings.model.dtype in ("float16", "half")
        else torch.bfloat16
    )
    backend: Backend
    outline: Backend
    if is_ascend(settings.device.kind):
        card, _ = open_launch_card(Launch(settings, ""))
        dtype = card.choose_dtype(dtype, settings.model.dtype != "auto")
        backend, outline = AscendBackend(card, dtype), AscendBackend.outline(card, dtype)
    else:
        backend, outline = (
            create_backend(settings.device.kind, dtype, host.usable_cores(), [], meta=m) for m in (False, True)
        )
    wanted = _USUAL_NEEDS
    if blueprint:
        wanted = list(blueprint.build(outline, 1, replace(Mesh.planned(settings), stages=1))[1].needs)
    page_size = settings.cache.block_size or backend.choose_page_size(wanted)
    use_graphs = isinstance(backend, AscendBackend) and not settings.model.enforce_eager
    reports = self_check.check_operators(backend, wanted, page_size, use_graphs=use_graphs, timed=True)
    return backend.describe_device(), reports


def try_collective(settings: EngineSettings) -> str | None:
    """Between the first two devices, each in a process of its own."""
    if not is_ascend(settings.device.kind):
        return None
    card, _ = open_launch_card(Launch(settings, ""))
    if card.runtime.device_count() < 2:
        return None
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(2) as pool:
        try:
            pool.starmap_async(_take_part, [(settings, rank, folder) for rank in range(2)], 1).get(
                _COLLECTIVE_TIMEOUT_S
            )
        except multiprocessing.TimeoutError:
            raise EngineError(f"an all-reduce between two devices took over {_COLLECTIVE_TIMEOUT_S:g} s") from None
        except Exception as error:
            raise EngineError(f"an all-reduce between two devices failed: {error}") from None
    return f"an all-reduce between two devices, over {'emulated ' * card.is_emulated}HCCL"


class _FolderStore:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def put(self, key: str, value: bytes) -> None:
        path = self._folder / key.encode().hex()
        path.with_suffix(".new").write_bytes(value)
        path.with_suffix(".new").rename(path)

    def take(self, key: str) -> bytes:
        while not (path := self._folder / key.encode().hex()).exists():
            time.sleep(0.01)
        return path.read_bytes()


def _take_part(settings: EngineSettings, rank: int, folder: str) -> None:
    card, _ = open_launch_card(Launch(settings, "", npu=(npu_host.visible_devices() or [0, 1])[rank]))
    link = HcclLink(Meeting("doctor", rank, 2, "", True, _FolderStore(folder), _COLLECTIVE_TIMEOUT_S, 0, False), card)
    if (total := link.all_reduce(torch.full((1, 1), rank + 1.0, device=card.device))().item()) != 3:
        raise EngineError(f"1 + 2 gave {total}")
