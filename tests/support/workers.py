"""How pytest-xdist divides the tests: in groups, each of which stays on one worker, so that no fixture is built twice."""

from pathlib import Path

import pytest

_TESTS = Path(__file__).parents[1]
_RAY = "ray"
_FOLDERS_WITH_ONE_SERVER = ("api", "qualify")


def _group_of(item):
    """A slow test is taken to start Ray unless it names a group. Two clusters at once would starve each other."""
    if own := item.get_closest_marker("xdist_group"):
        return own.args[0]
    if item.get_closest_marker("slow"):
        return _RAY
    path = item.path.relative_to(_TESTS)
    return path.parts[0] if path.parts[0] in _FOLDERS_WITH_ONE_SERVER else path.stem + "-in-" + item.path.parent.name


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """The long groups go first, and the many short ones fill the gaps at the end."""
    if not hasattr(config, "workerinput"):
        return (yield)
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    yield
    items.sort(key=lambda item: (_group_of(item) != _RAY, not item.get_closest_marker("slow")))
