"""Values files and Serve configs that were written for a release keep working."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.released import commands, deployment
from tests.released.facts import assert_kept, read

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

CHART = Path(__file__).parents[2] / "helm/ascend-ray"
# A Serve config has these elsewhere.
NOT_ARGS = ("api-key", "ray-address", "host", "port", "ssl-keyfile", "ssl-certfile")


@pytest.fixture
def no_ray():
    """On dedicated nodes nothing is asked of the cluster, so none is needed."""
    with mock.patch("ray.init", side_effect=ConnectionRefusedError):
        yield


def test_chart_values(release):
    assert_kept(read(release, "chart"), deployment.chart(CHART))


@pytest.mark.deploy
def test_the_example_values_render(release):
    assert_kept(read(release, "rendered"), deployment.rendered(CHART, release))


def test_deployments_keep_their_names(release, no_ray):
    assert_kept(read(release, "applications"), deployment.applications(release / "w8a8"))


def test_parser_names(release, no_ray):
    assert_kept(read(release, "parsers"), deployment.parsers(release / "w8a8"))


def test_every_flag_of_serve_is_an_arg_of_the_application(release, no_ray):
    from ascend_ray.cluster.deploy import build

    options = commands.as_options("serve", read(release, "flags")["serve"])
    args = {key: value for key, value in options.items() if key not in NOT_ARGS} | {"dedicated-nodes": False}
    with pytest.raises(ValueError, match="name a model"):
        build(args=args)
    with pytest.raises(ValueError, match="no-such-arg"):
        build(args | {"no-such-arg": 1})


def test_drain_node_takes_seconds_and_joins_the_cluster():
    """The tests of the chart drain a real node, with the command in its preStop hook."""
    script = (
        "import ray, runpy, sys;"
        "ray.init = lambda address, **_: sys.exit(f'joins {address}');"
        "runpy.run_module('ascend_ray.cluster.drain_node', run_name='__main__', alter_sys=True)"
    )
    done = subprocess.run([sys.executable, "-c", script, "1.5"], capture_output=True, text=True, timeout=120)
    assert done.stderr.endswith("joins auto\n"), done.stderr
