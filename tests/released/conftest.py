import pytest

from tests.released import routes
from tests.released.facts import RELEASES

assert RELEASES


@pytest.fixture(scope="session", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that record.py wrote for one release."""
    return request.param


@pytest.fixture(scope="module")
def server(release):
    with routes.serve(release) as server:
        yield server
