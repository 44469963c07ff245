"""The checks of `ascend-ray doctor` that need a device: every operator, and a collective."""

import multiprocessing
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from ascend_ray.backends import create_backend, op_specs
from ascend_ray.backends.ascend.backend import AscendBackend
from ascend_ray.backends.ascend.card import is_ascend
from ascend_ray.backends.ascend.checks.trials import OperatorReport, Plan, try_forms
from ascend_ray.backends.ascend.hccl import HcclCommunicator
from ascend_ray.backends.base import Backend
from ascend_ray.backends.operands import RoutingRule
from ascend_ray.config.engine import EngineSettings
from ascend_ray.errors import EngineError
from ascend_ray.host import npu_host, system
from ascend_ray.parallel.communicator import Rendezvous
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.protocol.launch import Launch
from ascend_ray.rank.planning.model_spec import ModelSpec
from ascend_ray.rank.startup.card import open_launch_card

__all__ = ["OperatorReport", "check_device", "try_collective"]

_COLLECTIVE_TIMEOUT_S = 120.0
# One of each kind, at the sizes of Qwen3-Next and DeepSeek.
_USUAL_SPECS: list[op_specs.OpSpec] = [
    op_specs.Norm(2048),
    op_specs.Mlp(2048, 512),
    op_specs.Heads(4, 1, 128, 128),
    op_specs.Heads(4, 1, 256, 64),
    op_specs.Latent(16, 512, 64, None),
    op_specs.Latent(16, 512, 64, 64),
    op_specs.Index(64, 128, 64, 64),
    op_specs.DeltaRule(4, 128, 8, 128),
    op_specs.Mixture(RoutingRule(experts=512, top_k=10, renormalise=True), 2048, 128, has_remote_experts=True),
    op_specs.Sample(32000),
]


def check_device(settings: EngineSettings, folder: Path | None) -> tuple[str, list[OperatorReport]]:
    model_spec = ModelSpec.read(folder, settings) if folder else None
    dtype = (
        model_spec.dtype
        if model_spec
        else torch.float16
        if settings.model.dtype in ("float16", "half")
        else torch.bfloat16
    )
    backend: Backend
    meta_backend: Backend
    if is_ascend(settings.device.kind):
        card, _ = open_launch_card(Launch(settings, ""))
        dtype = card.choose_dtype(dtype, settings.model.dtype != "auto")
        backend, meta_backend = AscendBackend(card, dtype), AscendBackend.meta(card, dtype)
    else:
        backend, meta_backend = (
            create_backend(settings.device.kind, dtype, system.usable_cores(), [], meta=m) for m in (False, True)
        )
    wanted = _USUAL_SPECS
    if model_spec:
        wanted = list(model_spec.build(meta_backend, 1, replace(Mesh.planned(settings), stages=1))[1].op_specs)
    page_size = settings.cache.block_size or backend.choose_page_size(wanted)
    use_graphs = isinstance(backend, AscendBackend) and not settings.model.enforce_eager
    reports = list(try_forms(backend, Plan(specs=wanted, page_size=page_size, use_graphs=use_graphs, is_timed=True)))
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
    comm = HcclCommunicator(
        Rendezvous("doctor", rank, 2, "", True, _FolderStore(folder), _COLLECTIVE_TIMEOUT_S, 0, False), card
    )
    if (total := comm.all_reduce(torch.full((1, 1), rank + 1.0, device=card.device))().item()) != 3:
        raise EngineError(f"1 + 2 gave {total}")
