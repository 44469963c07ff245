"""A real gateway, in front of an engine that a test plays by hand."""

import asyncio

from msgspec import msgpack, structs

from ascend_ray.config.server import ServerSettings
from ascend_ray.config.topology import served_models
from ascend_ray.gateway.gateway import Gateway
from ascend_ray.gateway.requests.params import SamplingParams
from ascend_ray.gateway.requests.request import GenerateRequest
from ascend_ray.gateway.routing.replicas import Replica
from ascend_ray.gateway.text.model_text import ModelFolders, ModelText
from ascend_ray.protocol.commands import Abort, Submit
from ascend_ray.protocol.outputs import Admission, EngineOutputs, EngineStats, SequenceOutput
from ascend_ray.protocol.requests import RequestOptions
from tests.support.fleet import ANY_ENGINE


class ScriptedGateway(Gateway):
    def __init__(self, model, text, answer=None, **options):
        """With `answer`, each sequence is at once given `answer(sequence)` as its output."""
        self._info = structs.replace(ANY_ENGINE, vocab_size=text.config["vocab_size"])
        super().__init__(model, text, self._info, **options)
        self.submitted, self.aborted, self._answer = [], [], answer
        self.add_replica("first")

    def add_replica(self, name):
        self.replica = Replica(name, "both", 0, self._receive)
        self.router.replicas.append(self.replica)
        self.router.on_event(self.replica, structs.replace(self._info, id=name))

    def step(self, *outputs):
        self.router.on_event(self.replica, EngineOutputs(list(outputs), EngineStats()))

    def _receive(self, command):
        command = msgpack.decode(msgpack.encode(command), type=type(command))
        if isinstance(command, Abort):
            self.aborted += command.ids
        elif isinstance(command, Submit):
            self.submitted += command.sequences
            if self._answer:
                asyncio.get_running_loop().call_soon(self.step, *map(self._answer, command.sequences))


def load(folder, **settings):
    """The first two arguments of a gateway."""
    [model] = served_models(ServerSettings.from_flat(model=str(folder), disable_log_stats=True, **settings))
    return model, ModelText(model.settings, ModelFolders(str(folder), str(folder)))


def request(prompts, **sampling):
    return GenerateRequest(prompts, SamplingParams(**sampling), RequestOptions())


def output(sequence, token_ids, finish_reason=None, **fields):
    return SequenceOutput(sequence.id, token_ids, admission=Admission(0, 0), finish_reason=finish_reason, **fields)
