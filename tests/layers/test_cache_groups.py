from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ascend_ray.backends.operands import KeyValueCache
from ascend_ray.backends.portable import PortableBackend
from ascend_ray.layers.cache_groups import allocate_pages, page_bytes, plan_groups
from ascend_ray.protocol.cache_specs import FullSpec, WindowSpec


def plan(windows):
    specs, numbers = plan_groups({str(layer): window for layer, window in enumerate(windows)})
    return specs, [numbers[str(layer)] for layer in range(len(windows))]


@pytest.mark.parametrize(
    ("windows", "full", "windowed"),
    [([None] * 30, 1, 0), ([9] * 32, 0, 1), ([9, None] * 12, 1, 1), ([None] * 21 + [9] * 7, 3, 1), ([], 1, 0)],
)
def test_groups_are_as_few_as_waste_nothing(windows, full, windowed):
    assert plan(windows)[0] == (FullSpec(),) * full + (WindowSpec(9),) * windowed


@given(st.lists(st.sampled_from([None, 4, 9]), min_size=1, max_size=70))
def test_layers_share_tensors_only_with_other_groups(windows):
    specs, numbers = plan(windows)
    assert [getattr(specs[number], "window", None) for number in numbers] == windows
    assert len(specs) <= 8

    backend = PortableBackend(torch.float32)
    caches = [KeyValueCache(1, 2, window, number) for window, number in zip(windows, numbers, strict=True)]
    allocate_pages(backend, caches, 2, 4)
    assert len({(cache.group, cache.keys.data_ptr()) for cache in caches}) == len(caches)
    assert page_bytes(backend, caches, 4) == max(Counter(numbers).values()) * backend.page_bytes(caches[:1], 4)
