import pytest
from ranks import Ranks


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """For the processes that the tests start. vLLM gets no reason to leave this machine."""
    settings = {
        "FP4KIT_VLLM": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("vllm")),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        yield


def _group(count):
    ranks = Ranks(count)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def one_rank(environment):
    yield from _group(1)


@pytest.fixture(scope="session")
def two_ranks(environment):
    yield from _group(2)


@pytest.fixture(params=["one_rank", "two_ranks"])
def ranks(request):
    return request.getfixturevalue(request.param)
