import psutil
import pytest

from benchmarks.versus_llama_cpp import OURS, Server, Workload, compare
from tests.measure.mock_server import mock_server, reply


def test_the_peer_with_the_best_median_counts():
    result = compare({OURS: [30, 60, 90], "erratic": [10, 20, 99], "steady": [39, 40, 41]})
    assert (result["ours"], result["peer"], result["ratio"], result["best_peer"]) == (60, 40, 1.5, "steady")


def test_our_requests_are_greedy_and_never_repeat():
    with mock_server() as mock:
        Server(psutil.Process(), mock.server_port, 0).rate(Workload(4, input_len=20, output_len=8, repeats=2))
    assert len({tuple(body["prompt"]) for body in mock.bodies}) == 8
    assert {(body["temperature"], body["ignore_eos"], body["max_tokens"]) for body in mock.bodies} == {(0, True, 8)}


def test_a_server_that_does_less_work_gets_no_figure():
    with mock_server(lambda body: reply(body | {"max_tokens": 7})) as mock, pytest.raises(SystemExit, match="20, 7"):
        Server(psutil.Process(), mock.server_port, 0).rate(Workload(1, input_len=20, output_len=8))
