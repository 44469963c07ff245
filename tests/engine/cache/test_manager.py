"""The cache groups, behind a real scheduler and a rank without tensors."""

import pytest

from ascend_ray.engine.scheduling.scheduler import Scheduler
from ascend_ray.protocol.cache_specs import FullSpec, WindowSpec
from ascend_ray.protocol.limits import Limits
from ascend_ray.protocol.requests import Sampling, SequenceRequest
from tests.support.fake_rank import FakeRank


class Run:
    def __init__(self, groups=None, pages=500, snapshots=None, length=1000):
        self.limits = Limits(length, 4, 16, pages, 4, 1, snapshots, paged_groups=groups or (FullSpec(),))
        self.scheduler, self.rank = Scheduler(self.limits, prefix_caching=True), FakeRank(self.limits)
        self.held, self.cached, self.ended = [], {}, {}

    def add(self, name, prompt, max_tokens=1):
        self.scheduler.add(SequenceRequest(name, prompt, Sampling(max_tokens=max_tokens)))

    def step(self, fails=False):
        if not (step := self.scheduler.plan()):
            return False
        self.held.append(self.limits.num_pages - self.scheduler.cache.pool.available)
        result = self.rank.execute(step, [0] * len(step.counts))
        result.not_finite = {row for row, token_ids in enumerate(result.token_ids) if token_ids and fails}
        for output in self.scheduler.complete(result):
            self.ended[output.id] = output.finish_reason
            if output.admission:
                self.cached[output.id] = output.admission.cached_tokens
        return True

    def serve(self, prompt, max_tokens=1, fails=False):
        """Returns the tokens that were cached."""
        self.add("only", prompt, max_tokens)
        while self.step(fails):
            self.scheduler.check_integrity()
        assert self.ended["only"] == ("error" if fails else "length")
        return self.cached["only"]


def words(length, first=0):
    return [(first + number * number) % 200 for number in range(length)]


LAYOUTS = pytest.mark.parametrize(
    "layout",
    [{}, {"snapshots": 8}, {"groups": (WindowSpec(9),)}, {"groups": (FullSpec(), WindowSpec(9))}],
    ids=["full", "recurrent", "window", "mixed"],
)


def test_pages_are_taken_as_a_prompt_advances():
    run = Run()
    run.serve(words(64))
    assert run.held[:4] == [4, 8, 12, 16]


def test_a_window_holds_few_pages_in_prefill_and_in_decode():
    run = Run((WindowSpec(9),), pages=7)
    run.serve(words(500), max_tokens=400)
    assert max(run.held) <= (9 + 16) // 4 + 1
    assert max(run.held[50:]) == 3


def test_what_a_window_gives_up_goes_to_the_full_layers():
    run = Run((FullSpec(), WindowSpec(9), WindowSpec(9)), pages=250 + 2 * 7)
    run.serve(words(900), max_tokens=100)
    assert not run.scheduler.take_outputs().stats.preemptions


def test_a_prefix_is_found_though_the_pages_before_its_window_are_gone():
    run = Run((WindowSpec(9),), pages=8)
    run.serve(words(200))
    assert run.serve(words(230)) == 200
    assert run.serve(words(100)) == 0


@LAYOUTS
def test_a_prompt_that_fails_leaves_nothing_to_be_found(layout):
    run = Run(**layout)
    run.serve(words(65), fails=True)
    assert not run.scheduler.prefixes.held
    assert [run.serve(words(65)), run.serve(words(65)) >= 56] == [0, True]


@LAYOUTS
def test_a_failure_spares_a_prefix_that_has_served_well(layout):
    run = Run(**layout)
    run.serve(words(48), max_tokens=3)
    assert run.serve(words(48) + words(30, first=7), fails=True) == 48
    assert run.serve(words(48) + words(30, first=7)) == 48


def test_a_failure_withdraws_the_hit_that_a_cancelled_prompt_left_unproven():
    run = Run()
    run.add("cancelled", words(65))
    run.step()
    run.scheduler.abort("cancelled")
    assert [run.serve(words(65), fails=True), run.serve(words(65))] == [16, 0]


def test_a_blocked_head_of_the_queue_is_not_looked_up_at_every_step():
    class Counting(dict):
        lookups = 0

        def get(self, *args):
            self.lookups += 1
            return super().get(*args)

    run = Run(pages=215)
    run.serve(words(800))
    run.add("running", words(40, first=1), max_tokens=12)
    run.add("blocked", words(840))
    for _ in range(4):
        run.step()
    pool = run.scheduler.cache.pool
    pool.by_name = Counting(pool.by_name)
    for _ in range(9):
        run.step()
    assert "blocked" not in run.cached
    assert pool.by_name.lookups == 0
    while run.step():
        pass
    assert run.cached["blocked"] == 800


def test_a_blocked_prompt_starts_as_soon_as_another_has_computed_enough_of_it():
    run = Run(pages=30, length=100)
    run.add("first", words(80), max_tokens=15)
    run.add("second", words(80))
    while not run.ended.get("second"):
        run.step()
    assert (run.cached["second"], run.ended["first"]) == (76, None)


@LAYOUTS
def test_after_a_reset_nothing_is_found_of_what_had_begun(layout):
    run = Run(**layout)
    run.serve(words(40, first=5))
    run.add("running", words(100), max_tokens=9)
    run.step()
    run.scheduler.reset_prefix_cache()
    while run.step():
        pass
    assert (run.ended["running"], run.scheduler.prefixes.held) == ("length", set())
    assert [run.serve(words(100)), run.serve(words(40, first=5)), run.serve(words(100)) > 80] == [0, 0, True]
