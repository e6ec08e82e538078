"""Streams, threads, graphs and overlapping launches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import FORMATS, assert_accurate, dense, make_layer, product, random_weight

from fp4kit import kernels

each_kernel = pytest.mark.parametrize("tokens", [2, 100])


def case(tokens, device, rows=1024, columns=1024):
    weight = random_weight("nvfp4", rows, columns, global_scale=1 / 500)
    x = torch.randn(tokens, columns, device=device).bfloat16()
    return make_layer(weight, device), x, dense(weight)


@each_kernel
def test_it_runs_on_the_callers_stream(tokens, gpu):
    layer, x, matrix = case(tokens, gpu)
    late = torch.zeros_like(x)
    layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # any other stream would read zeros
        y = layer(late.copy_(x))
    torch.cuda.synchronize()
    assert_accurate(y, product(x, matrix))


@each_kernel
def test_threads_each_get_their_own_answer(tokens, device):
    layer, x, _ = case(tokens, device, 256, 256)
    inputs = [x + i for i in range(4)]
    wanted = [layer(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: [layer(x) for _ in range(100)], inputs)
        for found, y in zip(results, wanted, strict=True):
            assert all(torch.equal(each, y) for each in found)


@pytest.mark.gpu
@each_kernel
def test_it_runs_on_a_gpu_that_is_not_the_current_one(tokens):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs an NVIDIA GPU besides the first")
    layer, x, matrix = case(tokens, "cuda:1")
    assert_accurate(layer(x), product(x, matrix))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("tokens", [2, 24, 100, 300])
def test_a_chain_of_overlapping_kernels_replays_in_a_graph(tokens, gpu):
    layers = [case(tokens, gpu)[0] for _ in range(8)]
    x = torch.empty(tokens, 1024, device=gpu, dtype=torch.bfloat16)
    torch.mm(x, x.T)  # cuBLAS cannot start up during a capture; our kernels can
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = torch.nn.Sequential(*layers)(x)
    for _ in range(5):
        wanted = x.normal_()
        graph.replay()
        for layer in layers:
            wanted = layer(wanted)
            torch.cuda.synchronize()
        assert wanted.isfinite().all() and wanted.any()
        assert torch.equal(y, wanted)


def test_the_first_launch_after_a_write_to_the_weights_does_not_overlap(cuda, monkeypatch):
    layer, x, _ = case(2, cuda)
    other, _, matrix = case(2, cuda)
    from fp4kit.kernels.cuda.gemm import Gemm  # needs cuda-bindings

    overlaps, launch = [], Gemm.__call__
    monkeypatch.setattr(Gemm, "__call__", lambda *args: overlaps.append(args[5]) or launch(*args))
    layer(x)
    layer.load_state_dict(other.state_dict())
    assert_accurate(layer(x), product(x, matrix))
    layer(x)
    assert overlaps == [True, False, True]


@pytest.mark.parametrize("format", FORMATS)
def test_the_operator_passes_torchs_own_checks(format, device):
    weight = kernels.pack(random_weight(format, 48, 64).to(device))
    x = torch.randn(3, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    bias = torch.randn(48, device=device, dtype=torch.bfloat16, requires_grad=True)
    results = torch.library.opcheck(torch.ops.fp4kit.linear.default, (x, bias, *weight))
    assert set(results.values()) == {"SUCCESS"}


def test_float32_says_that_it_is_slow(gpu):
    layer, x, _ = case(2, gpu)
    with pytest.warns(UserWarning, match="float32 activations take an exact but slow path"):
        layer(x.float())


def test_sizes_past_the_limit_are_refused(gpu):
    with pytest.raises(ValueError, match="at most 1,000,000"):
        make_layer(random_weight("nvfp4", 1_000_001, 16), gpu)


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("FP4KIT_BACKEND", "fastest")
    with pytest.raises(ValueError, match="FP4KIT_BACKEND is 'fastest'"):
        make_layer(random_weight("nvfp4", 16, 16), "cpu")


def test_a_device_without_kernels_gets_a_warning():
    with pytest.warns(UserWarning, match="slow on mps.*plain-torch path"):
        assert kernels.backend_for(torch.device("mps")).name == "torch"
