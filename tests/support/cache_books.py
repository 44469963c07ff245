"""Random cache layouts, and what must hold of a scheduler's cache whatever its layout."""

import functools

from msgspec import structs

from ascend_ray.engine.cache.paged import FullGroup
from ascend_ray.protocol.cache_specs import FullSpec, WindowSpec
from ascend_ray.protocol.prefixes import PrefixHasher, prefix_key
from ascend_ray.protocol.requests import RequestOptions, Sampling, SequenceRequest


def random_groups(rng):
    window, other = WindowSpec(rng.randint(1, 9)), WindowSpec(rng.randint(2, 20))
    return rng.choice([(FullSpec(),)] * 3 + [(window,), (FullSpec(), window), (FullSpec(), FullSpec(), window, other)])


def with_spare_pages(limits, spare):
    """Beyond those that the longest sequence needs."""
    return structs.replace(limits, num_pages=limits.pages_for(limits.max_model_len) + spare * len(limits.paged_groups))


def assert_books_balance(scheduler):
    scheduler.check_integrity()
    cache = scheduler.cache
    last = len(cache.groups) - 1
    snapshots = getattr(cache.groups[last], "slots", None)
    ends = {name for group, name in cache.pool.by_name if group == last} if snapshots is None else snapshots
    if last == 0 or snapshots is not None:
        assert cache.prefixes.held == set(map(prefix_key, ends))
    else:  # a prefix is lost with its last page in any group
        assert cache.prefixes.held <= set(map(prefix_key, ends))
    if snapshots and last == 1 and type(cache.groups[0]) is FullGroup:
        assert all((0, name) in cache.pool.by_name for name in snapshots), "a snapshot has outlived its page"


@functools.lru_cache(4096)
def _name_of(context, page_size):
    request = SequenceRequest("", [], Sampling(max_tokens=1), options=RequestOptions(cache_salt=str(context[0])))
    return PrefixHasher(request, list(context[1:]), page_size)[(len(context) - 1) // page_size - 1]


def assert_names_are_true(scheduler, rank, page_size):
    """What can be found holds what its name says, whether or not anyone comes to read it."""
    named = []
    for (group, name), page in scheduler.cache.pool.by_name.items():
        assert rank.pages[page][-1][0] == group, "named in another group"
        named.append((name, rank.pages[page][-1][1]))
    named += [(name, rank.snapshots[slot]) for name, slot in getattr(scheduler.cache.groups[-1], "slots", {}).items()]
    for name, context in named:
        assert isinstance(context, bytes), "named, but never written"
        assert _name_of(context, page_size) == name, "named after other tokens"
