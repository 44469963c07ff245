"""The steps, in their order."""

import asyncio
import contextlib
import json
import time
from datetime import UTC, datetime
from pathlib import Path

from ascend_ray.checkpoint.model_config import read_config
from ascend_ray.checkpoint.source import ModelSource
from ascend_ray.checkpoint.task import read_task
from ascend_ray.config.commands import QualifySettings
from ascend_ray.config.server import ServerSettings
from ascend_ray.errors import UserError
from ascend_ray.measure.client import Client
from ascend_ray.qualify import consistency, environment, parity, performance, tasks
from ascend_ray.qualify.behaviours import BEHAVIOURS
from ascend_ray.qualify.endpoint import Scored, ServerClient
from ascend_ray.qualify.launch import Address, changed_settings, serving
from ascend_ray.qualify.report import Report
from ascend_ray.qualify.steps import StepFailedError, StepSkippedError, record, require, step

_EAGER = "captured against eager"


class Checklist:
    def __init__(self, settings: QualifySettings, folder: Path) -> None:
        """Refuses a model that cannot be found or does not generate, before anything is written."""
        self._settings, self._folder = settings, folder
        given = changed_settings(settings, ServerSettings)
        self.report = Report(
            model=settings.model.name,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            quick=settings.quick,
            emulated=settings.device.kind.startswith("emulated"),
            versions=environment.installed_versions() | (_model_versions(settings) if settings.model.name else {}),
            settings={name: value if isinstance(value, str) else json.dumps(value) for name, value in given.items()},
        )
        self._replies: list[Scored] = []  # alone, cold and captured
        self._eager: list[Scored] = []
        self._scored: list[Scored] = []

    def run(self) -> Report:
        report, settings = self.report, self._settings
        if settings.url:
            environment.skip_doctor(report)
            asyncio.run(self._check(Address(settings.url, settings.api_key[0] if settings.api_key else None)))
        else:
            environment.run_doctor(report, settings, self._folder / "doctor.log")
            self._serve_and_check()
        if self._scored:  # now that the server has given its memory back
            with step(report, "accuracy", "parity with transformers") as outcome:
                if not (served_as := report.settings.get("served as")):
                    raise StepSkippedError("the server's /status does not tell its dtype")
                outcome.detail = parity.judge(settings, served_as, self._scored)
        reached = {check.section for check in report.checks}
        for section in ("accuracy", "performance"):
            if section not in reached:
                record(report, section, section, "skipped", "there was no server to ask")
        return report

    def _serve_and_check(self) -> None:
        report, settings = self.report, self._settings
        if not settings.model.enforce_eager:
            # First, since the devices hold one server at a time and the captured one is to read these replies back.
            with (
                step(report, "function", "start, eager") as outcome,
                serving(settings, self._folder / "serve-eager.log", enforce_eager=True) as address,
            ):
                self._eager = asyncio.run(self._replies_of(address))
                outcome.detail = f"it gave {len(self._eager)} replies to compare with"
            if report.checks[-1].status == "failed":
                return
        with contextlib.ExitStack() as stack:
            with step(report, "function", "start") as outcome:
                started = time.monotonic()
                address = stack.enter_context(serving(settings, self._folder / "serve.log"))
                outcome.detail = f"ready after {time.monotonic() - started:.1f} s"
            if report.checks[-1].status == "passed":
                asyncio.run(self._check(address))

    async def _replies_of(self, address: Address) -> list[Scored]:
        async with Client(*address) as client:
            return await consistency.alone(await ServerClient.open(client, self._settings.model_names))

    async def _check(self, address: Address) -> None:
        report, server = self.report, None
        async with Client(*address) as client:
            with step(report, "function", "model and version") as outcome:
                report.versions["server"] = str((await client.fetch("/version"))["version"])
                server = await ServerClient.open(client, self._settings.model_names)
                if (named := self._settings.served_model_name) and server.model not in named:
                    server = None
                    raise StepFailedError(f"the server does not have {' or '.join(named)}")
                outcome.detail = f"{server.model}, with a context of {server.context} tokens"
            if server:
                self._describe(server)
                await self._function(server)
                await self._accuracy(server)
                await self._performance(server)

    def _describe(self, server: ServerClient) -> None:
        report, replica = self.report, server.replica
        report.model = report.model or server.model
        if replica:
            report.settings |= {"back end": replica["backend"], "served as": replica["dtype"]}
            report.emulated |= replica["emulated"]

    async def _function(self, server: ServerClient) -> None:
        for name, behaviour in BEHAVIOURS.items():
            with step(self.report, "function", name) as outcome:
                outcome.detail = await behaviour(server)
        for name, other_path in (
            ("batched against alone", consistency.batched),
            ("cached against cold", consistency.cached),
        ):
            with step(self.report, "function", name) as outcome:
                self._replies = self._replies or await consistency.alone(server)
                outcome.detail = await consistency.judge(server, await other_path(server), self._replies)
        with step(self.report, "function", _EAGER) as outcome:
            if server.replica.get("captured") is False:
                raise StepSkippedError("this server captures no step")
            if not self._eager:
                raise StepSkippedError("it needs a second server, which --url does not start")
            require(self._replies, "the captured server gave no reply")
            outcome.detail = await consistency.judge(server, self._replies, self._eager)

    async def _accuracy(self, server: ServerClient) -> None:
        with step(self.report, "accuracy", "scoring a text") as outcome:
            self._scored = await parity.collect(server, 2 if self._settings.quick else 4)
            outcome.detail = f"{sum(len(each.logprobs) for each in self._scored)} tokens, for transformers to read"
        named = [task for each in self._settings.tasks or tasks.DEFAULT_TASKS for task in each.split(",")]
        for number, task in enumerate(named, 1):
            with step(self.report, "accuracy", f"lm-eval {Path(task).stem}") as outcome:
                folder = self._folder / "lm-eval" / str(number)
                outcome.detail = tasks.run_task(self.report, self._settings, server, task, folder)

    async def _performance(self, server: ServerClient) -> None:
        for name, load in (("checklist load", performance.checklist_load), ("concurrency sweep", performance.sweep)):
            with step(self.report, "performance", name) as outcome:
                if self.report.emulated:
                    raise StepSkippedError("an emulation's times say nothing about an NPU")
                outcome.detail = await load(self.report, server)


def _model_versions(settings: QualifySettings) -> dict[str, str | None]:
    folder = (source := ModelSource.from_settings(settings)).fetch_config()
    if read_task(folder, read_config(folder, settings.model.hf_overrides), settings).kind != "generate":
        raise UserError(f"only models that generate text can be qualified, and {settings.model.name} does not")
    files = [folder / name for name in ("config.json", "generation_config.json") if (folder / name).exists()]
    return {"model revision": source.pinned_revision, "model config": environment.digest(files)}
