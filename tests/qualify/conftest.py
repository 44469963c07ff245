import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tiny):
    with Server(
        tiny("chat"),
        "--served-model-name",
        "<b>m",
        "--max-model-len",
        512,
        "--cpu-threads",
        1,
        key="sk-not-for-the-report",
    ) as own:
        yield own
