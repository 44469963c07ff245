import pytest
import torch
from torch.testing import assert_close

from ascend_ray.backends.cpu import CpuBackend, available_isas
from ascend_ray.backends.operands import KeyValueCache
from ascend_ray.backends.portable import PortableBackend
from ascend_ray.config.engine import EngineSettings
from ascend_ray.parallel.mesh import Mesh
from ascend_ray.protocol.limits import Limits
from ascend_ray.rank.planning.model_spec import ModelSpec
from ascend_ray.rank.step.buffers import BatchBuffers, Shape
from tests.support.kernels import ints, make_batch, matrix, sampling_batch


@pytest.fixture
def backend():
    return CpuBackend(torch.float32, 2, available_isas()[0])


def test_a_replay_reads_its_inputs_again_even_through_torch_operators(backend):
    weight, x = matrix(backend, torch.randn(12, 12)), torch.zeros(3, 12)

    def step():
        hidden = backend.linear(x, weight, None)
        hidden = hidden.view(3, 3, 4).transpose(1, 2).reshape(3, 12).tanh() + torch.tensor([1.0])
        return (backend.swiglu(backend.linear(hidden, weight, None)),)

    graph = backend.capture(step)
    for _ in range(3):
        x.normal_()
        assert_close(graph.replay(), step(), atol=0, rtol=0)


def test_a_replay_leaves_eager_results_alone(backend):
    x = torch.randn(2, 8)
    graph = backend.capture(lambda: (backend.swiglu(backend.swiglu(x)),))
    held = [backend.swiglu(x + 1) for _ in range(3)]
    graph.replay()
    assert_close(held, [backend.swiglu(x + 1)] * 3)


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: x.nonzero(), lambda x: x[x > 0]])
def test_a_host_read_fails_the_capture(backend, read):
    with pytest.raises(RuntimeError, match="reads a tensor on the host"):
        backend.capture(lambda: (read(torch.ones(3)),))
    assert backend.swiglu(torch.ones(1, 2)).item() > 0  # and the back end runs eagerly again


def test_portable_decode_and_sampling_can_be_captured(backend):
    portable, cache = PortableBackend(torch.float32), KeyValueCache(1, 8)
    portable.allocate_pages([cache], 2, 16)
    cache.keys.normal_()
    cache.values.normal_()
    batch, params = make_batch([(3, 1)], ints([[1, 0]]), 16), sampling_batch([(1, 0.9, 0, 5)])
    qkv, cos_sin = torch.randn(3, 1, 1, 8), torch.randn(32, 8)

    def step():
        output = portable.attention(portable.rotary_and_cache(*qkv, cos_sin, cache, batch), cache, batch, 1.0)
        return output, portable.sample(output[0], params)

    graph = backend.capture(step)
    batch.lengths.fill_(20)
    assert_close(graph.replay(), step())


def test_graph_sizes_cover_every_batch_with_little_padding(backend):
    for limit in (1, 5, 17, 256, 1000):
        sizes = backend.graph_sizes(limit)
        assert sizes[-1] == limit
        assert all(min(size for size in sizes if size >= batch) <= batch * 1.125 for batch in range(1, limit + 1))


@pytest.mark.parametrize("name", ["qwen3-next", "granite-moe", "pangu", "deepseek-v3.2"])
def test_a_whole_decode_step_is_native_and_its_portable_form_is_static(backend, tiny, name):
    """The meta device has no values, so a host read or a shape that depends on data would raise."""
    model_spec = ModelSpec.read(tiny(name), EngineSettings.from_flat(model=name))

    def decode_step(backend):
        model, declared = model_spec.build(backend, 64, Mesh())
        backend.allocate_pages(declared.paged_caches, 5, 16)
        backend.allocate_states(declared.state_caches, 4)
        batch = BatchBuffers(backend, Limits(64, 3, 3, 4, 16)).view(Shape(3, 3, 4))
        return lambda: (model.logits(*model([batch], [None])),)

    assert decode_step(PortableBackend(torch.float32, "meta"))()[0].shape == (3, 1003)
    assert backend.capture(decode_step(backend))._recorder._commands_run == 0  # no callback to Python
