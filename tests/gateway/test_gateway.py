import asyncio
import random

import pytest

from ascend_ray.errors import GenerationError, RequestError
from ascend_ray.gateway.requests.events import Finish, Text
from ascend_ray.protocol.outputs import EngineOutputs, EngineStats
from tests.gateway.scripted import ScriptedGateway, load, output, request

APPLE = 11977


@pytest.fixture(scope="module")
def seeded(smol):
    return load(smol, seed=7)


def seeds(seeded, **options):
    gateway = ScriptedGateway(*seeded, **options)
    asyncio.run(gateway.generate(request([[1]] * 50)))
    return [sequence.sampling.seed for sequence in gateway.submitted]


def test_gateways_give_different_seeds_which_repeat_from_run_to_run(seeded):
    first, again = ([seed for number in range(4) for seed in seeds(seeded, number=number)] for _ in range(2))
    assert first == again
    assert len(set(first)) == 200


def test_a_lone_gateway_keeps_its_released_seeds(seeded):
    released = random.Random(7)
    assert seeds(seeded) == [released.getrandbits(63) for _ in range(50)]


def test_one_bad_request_starts_none_of_those_that_came_with_it(seeded):
    gateway = ScriptedGateway(*seeded)
    with pytest.raises(RequestError, match="token id"):
        asyncio.run(gateway.generate(request([[1]]), request([[-1]])))
    assert not gateway.submitted


def test_a_failed_sequence_ends_its_whole_request(seeded):
    async def run():
        generation = await gateway.generate(request([[1], [2]]))
        gateway.step(output(gateway.submitted[0], [], "error"))
        await gateway.finish(generation)

    gateway = ScriptedGateway(*seeded)
    with pytest.raises(GenerationError, match="not finite"):
        asyncio.run(run())
    assert gateway.submitted[1].id in gateway.aborted


def test_an_isolated_failure_keeps_its_text_and_spares_the_other_choices(seeded):
    async def run():
        generation = await gateway.generate(request([[1]], n=2, stop="apples"), isolates_failures=True)
        bad, good = gateway.submitted
        gateway.step(output(bad, [APPLE]), output(good, [APPLE]))
        gateway.step(output(bad, [], "error"))
        gateway.step(output(good, [APPLE], "length"))
        return [delta async for deltas in generation.stream() for delta in deltas]

    gateway = ScriptedGateway(*seeded)
    bad, good = asyncio.run(run())
    assert (bad.events[0], bad.events[1].reason) == (Text(" apple"), "error")
    assert "not finite" in bad.events[1].error
    assert good.events == [Text(" apple apple"), Finish("length")]
    assert gateway.load == 0


def test_a_prompt_that_ends_two_replicas_can_fail_alone(seeded):
    async def run():
        generation = await gateway.generate(request([[1], [2]]), isolates_failures=True)
        fatal, innocent = gateway.submitted
        for name in ("second", "third"):
            step = EngineOutputs([output(innocent, [APPLE])], EngineStats(), admitted=[fatal.id])
            gateway.router.on_event(gateway.replica, step)
            gateway.router.remove(gateway.replica, "a rank has died")
            gateway.add_replica(name)
        gateway.step(output(innocent, [APPLE], "length"))
        return await gateway.finish(generation)

    gateway = ScriptedGateway(*seeded)
    fatal, innocent = asyncio.run(run())
    assert (fatal.finish_reason, innocent.finish_reason, innocent.token_ids) == ("error", "length", [APPLE] * 3)
    assert "a rank has died" in fatal.error


def test_the_end_of_the_engine_is_not_isolated(seeded):
    async def run():
        generation = await gateway.generate(request([[1], [2]]), isolates_failures=True)
        gateway.fail("the engine has ended")
        await gateway.finish(generation)

    gateway = ScriptedGateway(*seeded)
    with pytest.raises(GenerationError, match="has ended"):
        asyncio.run(run())
