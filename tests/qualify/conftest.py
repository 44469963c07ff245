import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tiny):
    flags = "--served-model-name", "<b>m", "--cpu-threads", 1, "--max-num-seqs", 16
    with Server(tiny("chat"), *flags, key="sk-not-for-the-report") as own:
        yield own
