"""Control calls, from real routers to supervised engines and their ranks, over real sockets and without Ray."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from ascend_ray.engine.server import EngineServer
from ascend_ray.engine.startup import InProcessLauncher
from ascend_ray.engine.supervisor import Supervisor
from ascend_ray.errors import EngineError, RequestError
from ascend_ray.gateway.routing import router
from ascend_ray.gateway.service import Service
from ascend_ray.launch.discovery import connect_pools
from ascend_ray.protocol.control import ResetPrefixCache, Resize, StartProfile, StopProfile
from ascend_ray.rank.profile import Profiler
from ascend_ray.transport import sockets
from tests.support.fleet import Fleet, ListedRegistry, finished
from tests.support.group import ThreadLauncher, cut_off, small_launch, spell_out
from tests.support.logs import messages
from tests.support.server import wait_until

PROMPT = list(range(1, 40))


class Pool:
    """Replicas of one launch, and gateways in front of them."""

    def __init__(self, stack, folder, **settings):
        self._stack, self._settings, self._launch = stack, spell_out(settings), small_launch(folder, **settings)
        self.registry = ListedRegistry()

    def replica(self, launcher=None, starts=True):
        """It joins as a replica of Serve does."""
        server, launcher = EngineServer(rebuilds=True), launcher or ThreadLauncher()
        supervisor = Supervisor(server, launcher)
        self.registry.add(sockets.listen("127.0.0.1", server.serve_gateway))
        for operation in self.registry.wanted.values():
            server.control.run(operation)

        def start():
            supervisor.start(self._launch)
            threading.Thread(target=supervisor.run, daemon=True).start()

        def stop():
            server.rebuilds = False
            server.withdraw("the test is over", restarting=False)
            for pairs in list(getattr(launcher, "pairs", {}).values()):
                cut_off(pairs)

        self._stack.callback(stop)
        if starts:
            start()
        return SimpleNamespace(server=server, launcher=launcher, start=start)

    def gateway(self):
        fleet = self._stack.enter_context(Fleet(max_replicas=4, **self._settings))
        fleet.spawn(connect_pools(fleet.router, {"both": self.registry})).result()
        wait_until(lambda: fleet.router.ready("both"))
        return fleet


@pytest.fixture
def pool(tiny):
    with contextlib.ExitStack() as stack:
        yield lambda name="qwen3", **settings: Pool(stack, tiny(name), **settings)


@pytest.fixture
def profiled(tmp_path):
    return {"profiler_config": {"torch_profiler_dir": str(tmp_path / "traces")}}


def resize(fleet, size):
    return fleet.spawn(Service([fleet]).resize(fleet, size))


def sizes(fleet):
    return [replica.info and replica.info.dp_size for replica in fleet.router.replicas]


def hits(fleet):
    return fleet.metric("vllm:prefix_cache_hits_total")


def test_a_reset_reaches_every_replica_and_every_router_forgets(pool):
    pool = pool()
    pool.replica(), pool.replica(InProcessLauncher())
    first, second = pool.gateway(), pool.gateway()
    wait_until(lambda: len(first.router.ready("both")) == len(second.router.ready("both")) == 2)
    first.generate([PROMPT, PROMPT[::-1]], max_tokens=2)
    first.generate([PROMPT], max_tokens=2)
    assert hits(first) == 32
    wait_until(lambda: all(target.prefixes for target in first.router.ready("both")))
    wait_until(lambda: any(target.prefixes for target in second.router.ready("both")))
    assert len(second.call(ResetPrefixCache()).result(60)) == 2
    assert not any(target.prefixes for target in second.router.ready("both"))
    wait_until(lambda: not any(target.prefixes for target in first.router.ready("both")))
    first.generate([PROMPT, PROMPT[::-1]], max_tokens=2)
    assert hits(first) == 32


@pytest.mark.parametrize("layout", [{}, {"pp": 2}], ids=str)
def test_streams_are_the_same_across_resets_that_preempt_them(pool, layout):
    pool = pool(**layout)
    pool.replica()
    fleet, sampling = pool.gateway(), {"max_tokens": 400, "temperature": 1.0, "seed": 3}
    results = fleet.begin([PROMPT, PROMPT[:5]], **sampling)
    while not results[0].finish_reason:
        length = len(results[0].token_ids)
        fleet.call(ResetPrefixCache(reset_running_requests=True)).result(60)
        wait_until(lambda length=length: len(results[0].token_ids) > length + 50 or results[0].finish_reason)
    assert fleet.metric("vllm:num_preemptions_total") > 0
    quiet = fleet.generate([PROMPT, PROMPT[:5]], **sampling)
    assert [each.token_ids for each in finished(results)] == [each.token_ids for each in quiet]


@pytest.mark.parametrize("has_spare_devices", [True, False])
def test_of_two_resizes_through_two_gateways_the_loser_is_told_why(pool, has_spare_devices):
    pool = pool("qwen3-moe", ep=True)
    launcher = pool.replica().launcher
    winner, loser = pool.gateway(), pool.gateway()
    launcher.may_start.clear()
    launcher.has_spare_devices = has_spare_devices
    won = resize(winner, 2)
    wait_until(lambda: Service([loser]).is_resizing)
    # Past the gateway's own check, as when the two requests cross the notice.
    assert str(loser.call(Resize(3)).exception(60)) == "replica 0: a resize is already under way"
    assert Service([loser]).is_resizing and not won.done()
    launcher.may_start.set()
    won.result(120)
    assert sizes(winner) == [2] and not Service([winner]).is_resizing
    wait_until(lambda: sizes(loser) == [2])
    assert pool.registry.wanted == {"size": Resize(2)}


def test_a_size_reaches_a_replica_that_is_starting_and_one_that_comes_later_unless_it_failed(pool):
    pool = pool("qwen3-moe", ep=True)
    pool.replica().launcher.has_spare_devices = False
    fleet, starting = pool.gateway(), pool.replica(starts=False)
    starting.launcher.may_start.clear()
    with ThreadPoolExecutor(1) as threads:
        started = threads.submit(starting.start)
        try:
            resize(fleet, 2).result(120)
        finally:
            starting.launcher.may_start.set()
        started.result(120)
    wait_until(lambda: sizes(fleet) == [2, 2])
    with pytest.raises(RequestError, match="too few"):
        resize(fleet, 30).result(120)
    pool.replica()
    wait_until(lambda: sizes(fleet) == [2, 2, 2])


def test_a_rebuilt_group_and_a_later_replica_replay_the_wanted_state_before_they_serve(pool, profiled, tmp_path):
    pool = pool(tp=2, **profiled)
    first = pool.replica()
    fleet, engine = pool.gateway(), first.server.engine
    fleet.call(StartProfile()).result(60)
    cut_off(first.launcher.pairs[engine])
    pool.replica()
    wait_until(lambda: first.server.engine not in (engine, None))
    wait_until(lambda: len(fleet.router.ready("both")) == 2 and fleet.metric("ascend_ray:replica_failures_total"))
    fleet.generate([PROMPT, PROMPT[::-1]], max_tokens=2)
    assert sorted(fleet.call(StopProfile()).result(60)) == sorted(map(str, (tmp_path / "traces").iterdir()))
    assert len(list((tmp_path / "traces").iterdir())) == 4
    pool.replica()
    wait_until(lambda: len(fleet.router.ready("both")) == 3)
    fleet.generate([PROMPT[n:] for n in range(6)], max_tokens=2)
    assert fleet.call(StopProfile()).result(60) == [None] * 6


@pytest.mark.parametrize("is_required", [True, False])
def test_a_replica_that_cannot_replay_serves_only_if_it_may(
    pool, profiled, tmp_path, monkeypatch, records, is_required
):
    (tmp_path / "traces").touch()
    monkeypatch.setattr(StartProfile, "is_required", is_required)
    pool = pool(**profiled)
    pool.registry.wanted["profile"] = StartProfile()
    replica = pool.replica(starts=False)
    with pytest.raises(EngineError, match="cannot write to") if is_required else contextlib.nullcontext():
        replica.start()
    assert bool(replica.server.engine) == bool(replica.launcher.pairs) == (not is_required)
    assert any("serves without StartProfile" in line for line in messages(records)) == (not is_required)


def test_a_call_that_fails_names_its_rank_and_costs_no_request_anything(pool, profiled, tmp_path):
    (tmp_path / "traces").touch()
    pool = pool(tp=2, **profiled)
    pool.replica()
    fleet = pool.gateway()
    results = fleet.begin([PROMPT], max_tokens=200)
    with pytest.raises(EngineError, match=r"^replica 0: rank 0: --profiler-config: cannot write to"):
        fleet.call(StartProfile()).result(60)
    assert len(finished(results)[0].token_ids) == 200
    assert not pool.registry.wanted and not fleet.metric("ascend_ray:replica_failures_total")


@pytest.mark.parametrize("launcher", [ThreadLauncher, InProcessLauncher])
def test_no_watchdog_takes_a_long_call_for_a_stall(pool, monkeypatch, launcher):
    pool, began, ages = pool(stall_timeout=2), threading.Event(), []
    engine = pool.replica(launcher()).server.engine
    caller, other = pool.gateway(), pool.gateway()

    def slow(profiler):
        began.set()
        time.sleep(3.5)
        ages.append(engine.executor.step_age)

    monkeypatch.setattr(router, "_GROUP_GRACE_S", 0)
    monkeypatch.setattr(Profiler, "stop", slow)
    call = caller.call(StopProfile())
    assert began.wait(60)
    results = other.begin([PROMPT], max_tokens=2)
    call.result(60)
    finished(results)
    assert ages == [pytest.approx(0, abs=0.1)]
    assert not engine.failure and not other.metric("ascend_ray:replica_failures_total")


def test_a_rank_that_misses_the_calls_deadline_is_named_and_its_group_rebuilt(pool, monkeypatch):
    pool, thaw = pool(tp=2), threading.Event()
    pool.replica()
    fleet = pool.gateway()
    monkeypatch.setattr(StopProfile, "timeout", 1.0)
    monkeypatch.setattr(Profiler, "stop", lambda profiler: profiler._name.startswith("rank1") and thaw.wait())
    try:
        assert str(fleet.call(StopProfile()).exception(60)) == "replica 0: rank 1 did not finish StopProfile within 1 s"
    finally:
        thaw.set()
    fleet.generate([PROMPT], max_tokens=2)
    assert fleet.metric("ascend_ray:replica_failures_total") == 1


def test_a_replica_that_is_lost_during_a_call_fails_it_at_once(pool, monkeypatch):
    pool, began, thaw = pool(), threading.Event(), threading.Event()
    server = pool.replica().server
    fleet = pool.gateway()
    monkeypatch.setattr(Profiler, "stop", lambda profiler: began.set() or thaw.wait())
    call = fleet.call(StopProfile())
    assert began.wait(60)
    server.withdraw("its node has gone", restarting=False)
    thaw.set()
    assert "its node has gone" in str(call.exception(60))
