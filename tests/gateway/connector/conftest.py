import pytest

from ascend_ray.config.nodes import TOKEN_VARIABLE


@pytest.fixture(autouse=True, scope="module")
def one_host():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(TOKEN_VARIABLE, "a secret of these tests")
        for name in ("VLLM_HOST_IP", "HCCL_IF_IP"):
            patch.delenv(name, raising=False)
        yield
