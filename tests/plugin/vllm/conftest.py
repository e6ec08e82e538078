import os
from pathlib import Path

import pytest
from ranks import Ranks, loopback


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """For the processes that the tests start. vLLM gets no reason to leave this machine."""
    tests = Path(__file__).parents[2]
    settings = {
        "FP4KIT_VLLM": "1",
        "FP4KIT_CACHE_DIR": tmp_path_factory.mktemp("fp4kit"),
        "PYTHONPATH": os.pathsep.join(map(str, (tests, tests.parent))),  # the worker, and this tree
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CACHE_ROOT": tmp_path_factory.mktemp("vllm"),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback(),
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, str(value))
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
