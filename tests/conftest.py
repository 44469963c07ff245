import functools
import signal
from pathlib import Path

import hypothesis
import pytest

from ascend_ray.checkpoint.source import ModelSource
from tests.support import checkpoints

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kuberay-crds", type=Path, help="the folder with KubeRay's resource definitions")


@pytest.fixture(scope="session")
def smol() -> Path:
    """The folder of a real, trained model."""
    source = ModelSource("HuggingFaceTB/SmolLM2-135M-Instruct")
    source.fetch_config()
    source.fetch_tokenizer()
    return source.fetch_weights()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, smol):
    """`tiny(name)` is the folder of a small random checkpoint, written by transformers."""

    @functools.cache
    def build(name: str) -> Path:
        return checkpoints.save(name, tmp_path_factory.mktemp(name), tokenizer_from=smol)

    return build
