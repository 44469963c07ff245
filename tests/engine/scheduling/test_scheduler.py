"""The scheduler against a simulated rank, whose tokens depend on everything that it finds in the pages."""

import random
import zlib
from collections import deque

import pytest

from ascend_ray.engine.cache.pages import prefix_key
from ascend_ray.engine.scheduling.scheduler import Scheduler
from ascend_ray.protocol.limits import Limits
from ascend_ray.protocol.outputs import TokenLogprobs
from ascend_ray.protocol.requests import RequestOptions, Sampling, SequenceRequest
from ascend_ray.protocol.steps import StepResult

STOP = 0


def next_token(context):
    return zlib.crc32(bytes(context)) % 23


def expected_reply(request):
    tokens = list(request.prompt)
    for _ in range(request.sampling.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] == STOP:
            break
    return tokens[len(request.prompt) :]


class SimulatedRank:
    """Each cache slot holds the whole context that it was computed from, so any wrongly shared page is noticed."""

    def __init__(self, limits, rng):
        self.limits, self.rng = limits, rng
        self.memory, self.req_indices, self.pages, self.due = {}, {}, {}, {}
        self.states, self.snapshots = {}, {}  # a recurrent state is simulated by the tokens that went into it

    def slot(self, req_index, position):
        return self.pages[req_index][position // self.limits.page_size], position % self.limits.page_size

    def execute(self, step):
        assert sum(step.counts) <= self.limits.max_step_tokens
        assert len(set(step.req_indices)) == len(step.req_indices) <= self.limits.max_sequences
        for new_request in step.new_requests:
            (
                self.req_indices[new_request.req_index],
                self.pages[new_request.req_index],
                self.due[new_request.req_index],
            ) = new_request, [], {}
            self.states[new_request.req_index] = self.snapshots[new_request.snapshot] if new_request.snapshot else []
        for req_index, pages in step.new_pages.items():
            assert all(1 <= page <= self.limits.num_pages for page in pages)
            self.pages[req_index] += pages
        for req_index, token in step.pp_tokens.items():
            assert self.req_indices[req_index].token_ids[self.req_indices[req_index].cached_len :] == [token]
        for req_index, length, snapshot in step.due_snapshots:
            self.due[req_index][length] = snapshot
        if step.num_draft_tokens:
            assert set(step.counts) == {1}
            assert len(step.req_indices) * (1 + step.num_draft_tokens) <= self.limits.draft_rows
        result = StepResult([[] for _ in step.req_indices])
        for row, (req_index, count) in enumerate(zip(step.req_indices, step.counts, strict=True)):
            self.write(row, req_index, count + step.num_draft_tokens, result)
        for req_index in step.req_indices:  # as in attention, every write comes before any read
            state = self.req_indices[req_index]
            for position in range(state.cached_len):
                assert self.memory[self.slot(req_index, position)] == state.token_ids[: position + 1]
        for req_index, snapshot in step.snapshots.items():
            assert 1 <= snapshot <= self.limits.num_snapshots
            self.snapshots[snapshot] = self.states[req_index]
        return result

    def write(self, row, req_index, count, result):
        state = self.req_indices[req_index]
        tokens, start = state.token_ids, state.cached_len
        assert start + count <= self.limits.max_model_len
        drafts = max(0, start + count - len(tokens))
        accepted = self.rng.randint(0, drafts)
        if start + count >= len(tokens):
            for _ in range(accepted + 1):
                tokens.append(next_token(tokens))
                result.token_ids[row].append(tokens[-1])
        state.cached_len += count - (drafts - accepted)
        if self.limits.num_snapshots is not None:
            assert self.states[req_index] == tokens[:start]
            self.states[req_index] = tokens[: state.cached_len]
            for length in self.due[req_index].keys() & range(start + 1, state.cached_len + 1):
                self.snapshots[self.due[req_index].pop(length)] = tokens[:length]
        for position in range(start, start + count):
            self.memory[self.slot(req_index, position)] = (
                tokens[: position + 1] if position < state.cached_len else "draft"
            )
        scored = range(max(start + 1, state.scored_len), min(start + count + 1, state.prompt_len))
        if scored:
            result.prompt_scores[row] = [TokenLogprobs(0, position, [], []) for position in scored]


def random_request(rng, number, limits, earlier):
    stem = rng.choice(earlier)[: rng.randint(0, 40)] if earlier else []
    prompt = (stem + rng.choices(range(1, 4), k=rng.randint(1, 12)))[: limits.max_model_len - 1]
    sampling = Sampling(
        max_tokens=rng.randint(0, limits.max_model_len - len(prompt)),
        stop_token_ids=frozenset([STOP]),
        prompt_logprobs=rng.choice([None, None, 0]),
    )
    request = SequenceRequest(str(number), prompt, sampling)
    earlier.append(prompt + expected_reply(request))
    return request


def simulate(seed, has_state):
    rng = random.Random(seed)
    page_size, length, req_indices = rng.choice([1, 4, 7]), rng.randint(8, 48), rng.randint(1, 6)
    pages = -(-length // page_size) + rng.choice([0, 2, 10, 200])
    tokens, max_query_len = rng.randint(req_indices, 30), rng.choice([1, 1, 4])
    snapshots = rng.choice([0, 1, 3, 50, 50]) if has_state else None
    limits = Limits(
        length, req_indices, tokens, pages, page_size, max_query_len, snapshots, min(tokens, 12) * (max_query_len > 1)
    )
    stages = rng.choice([1, 1, 3]) if limits.max_query_len == 1 else 1
    scheduler, rank = Scheduler(limits, prefix_caching=rng.random() < 0.8, stages=stages), SimulatedRank(limits, rng)
    earlier = []
    arrivals = deque(random_request(rng, number, limits, earlier) for number in range(25))
    live, replies, scored, steps = {}, {}, {}, deque()
    while arrivals or live or steps:
        while arrivals and rng.random() < 0.4:
            request = arrivals.popleft()
            live[request.id], replies[request.id], scored[request.id] = request, [], []
            scheduler.add(request)
        if live and rng.random() < 0.03:
            scheduler.abort(live.pop(rng.choice(list(live))).id)
        while len(steps) <= stages and (step := scheduler.plan(rng.randrange(max_query_len))):
            steps.append(step)
        assert steps or not live, "work is waiting, but nothing runs"
        for output in scheduler.complete(rank.execute(steps.popleft())) if steps else []:
            request = live[output.id]
            replies[output.id] += output.token_ids
            scored[output.id] += [score.rank for score in output.prompt_scores or []]
            if output.finish_reason:
                assert replies[output.id] == expected_reply(live.pop(output.id))
                assert (output.finish_reason == "stop") == (STOP in replies[output.id])
                if request.sampling.prompt_logprobs is not None:
                    assert scored[output.id] == list(range(1, len(request.prompt)))
    stats = scheduler.take_outputs().stats
    assert (stats.running, stats.waiting, stats.cache_usage, stats.queued_tokens) == (0, 0, 0, 0)
    assert scheduler.prefixes.held == set(
        map(prefix_key, getattr(scheduler._snapshots, "_slots", scheduler._pages._page_by_hash))
    )
    if snapshots := scheduler._snapshots:
        assert sorted([*snapshots._free, *snapshots._slots.values()]) == list(range(1, limits.num_snapshots + 1))
        assert snapshots._slots.keys() <= scheduler._pages._page_by_hash.keys()
    return stats


@pytest.mark.parametrize("has_state", [False, True])
def test_every_reply_is_right_and_nothing_leaks(has_state):
    runs = [simulate(seed, has_state) for seed in range(400)]
    assert sum(run.preemptions > 0 for run in runs) > 50
    assert sum(run.prefix_hits > 0 for run in runs) > 200


@pytest.fixture
def scheduler():
    return Scheduler(Limits(64, 4, 10, 100, 4), prefix_caching=True)


def request(name, prompt, salt=""):
    return SequenceRequest(name, prompt, Sampling(max_tokens=9), options=RequestOptions(cache_salt=salt))


def test_the_next_step_is_planned_before_a_result_and_mixes_decodes_with_prefill(scheduler):
    scheduler.add(request("short", [1, 2]))
    scheduler.add(request("long", list(range(30))))
    assert [scheduler.plan().counts for _ in range(2)] == [[2, 8], [1, 9]]


def test_a_decode_step_carries_only_what_changed(scheduler):
    scheduler.add(request("a", [1, 2, 3]))
    _, second, third = (scheduler.plan() for _ in range(3))
    assert (second.new_requests, second.new_pages) == ([], {})
    assert (third.new_requests, third.new_pages) == ([], {0: [2]})


def test_siblings_share_a_prompt_within_one_step_unless_their_salts_differ():
    scheduler = Scheduler(Limits(64, 4, 100, 100, 4), prefix_caching=True)
    for name, salt in (("a", ""), ("b", ""), ("c", "tenant")):
        scheduler.add(request(name, list(range(9)), salt))
    assert scheduler.plan().counts == [9, 1, 9]


def test_a_pipeline_has_a_batch_in_flight_for_each_stage():
    scheduler = Scheduler(Limits(64, 6, 100, 100, 4), prefix_caching=False, stages=3)
    for number in range(6):
        scheduler.add(request(str(number), [1, 2]))
    scheduler.plan()
    assert scheduler.plan() is None
    scheduler.complete(StepResult([[7]] * 6))
    assert [scheduler.plan().pp_tokens for _ in range(3)] == [{0: 7, 1: 7}, {2: 7, 3: 7}, {4: 7, 5: 7}]


def test_a_preempted_sequence_goes_before_those_that_came_after_it():
    scheduler, admitted = Scheduler(Limits(12, 2, 100, 4, 4), prefix_caching=False), []
    for number in (1, 2, 3):
        scheduler.add(request(str(number), [number] * 3))
    while step := scheduler.plan():
        admitted += [new_request.token_ids[0] for new_request in step.new_requests]
        scheduler.complete(StepResult([[7]] * len(step.req_indices)))
    assert admitted[:4] == [1, 2, 2, 3]
