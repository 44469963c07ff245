import pytest

from ascend_ray.engine.scheduling.scheduler import Scheduler
from ascend_ray.protocol.limits import Limits
from ascend_ray.protocol.requests import Sampling, SequenceRequest
from ascend_ray.protocol.steps import StepResult
from ascend_ray.transport import wire


@pytest.mark.parametrize("sequences", [1, 100])
def test_a_decode_step_takes_two_bytes_for_each_sequence(sequences):
    scheduler = Scheduler(Limits(64, sequences, 512, 200, 16), prefix_caching=True)
    for number in range(sequences):
        scheduler.add(SequenceRequest(str(number), [number], Sampling(max_tokens=9)))
    scheduler.plan()
    assert len(wire.pack(scheduler.plan())) <= 66 + 2 * sequences
    assert len(wire.pack(StepResult([[7]] * sequences, device_seconds=0.1))) <= 42 + 2 * sequences
