import pytest
import torch
from qr_inputs import allowed, families, geqrf_residuals, residuals

import fp4kit
from fp4kit.kernels.householder.qr import qr_gradient

pytestmark = pytest.mark.filterwarnings("error:fp4kit")
SQUARE = [1, 2, 3, 8, 31, 32, 33, 64, 100, 176, 289, 513, 1000, 1100]
TALL = [(7, 1), (40, 32), (500, 17), (300, 45), (1024, 33), (1025, 64), (5000, 40), (20000, 3)]


def assert_as_accurate_as_torch(a, names):
    before = a.clone()
    for ours, theirs, measure in (
        (fp4kit.geqrf, torch.geqrf, geqrf_residuals),
        (fp4kit.qr, torch.linalg.qr, residuals),
    ):
        found = measure(a, *ours(a))
        is_good = (found <= allowed(measure(a, *theirs(a)), a.shape[-1])).all(0).tolist()
        assert not [name for name, good in zip(names, is_good, strict=True) if not good], found
    assert torch.equal(a, before)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(n, n) for n in SQUARE] + TALL, ids=str)
def test_every_family_is_as_accurate_as_torchs(shape):
    kinds = families(*shape, "cuda")
    assert_as_accurate_as_torch(torch.stack(list(kinds.values())), kinds)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [2, 3, 4, 6, 12, 33])
def test_no_unlucky_matrix_among_many_small_ones(n):
    """The bound is tightest here, where torch is now and then nearly exact."""
    assert_as_accurate_as_torch(torch.randn(2000, n, n, device="cuda"), range(2000))


@pytest.mark.parametrize(
    "shape",
    [(3, 20, 9), (2, 290, 30), (2, 290, 70), (1, 1060, 40), (140, 64, 64), (30, 600, 130)],
    ids=str,
)
@pytest.mark.sanitize
def test_small_cases_of_each_kernel_give_torchs_factors(shape, cuda):
    a = torch.randn(shape)
    for ours, theirs in ((fp4kit.geqrf, torch.geqrf), (fp4kit.qr, torch.linalg.qr)):
        found, wanted = ours(a.to(cuda)), theirs(a.double())
        assert type(found) is type(wanted)
        found = [each.cpu().double() for each in found]
        torch.testing.assert_close(found, list(wanted), atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70000, 2, 2), (70, 2050, 33), (1, 132 * 1024, 2)], ids=str)
def test_batches_that_take_several_rounds_and_the_tallest_matrix(shape):
    rows = min(shape[1], torch.cuda.get_device_properties().multi_processor_count * 1024)
    a = torch.randn(shape[0], rows, shape[2], device="cuda")
    q, r = fp4kit.qr(a)
    assert residuals(a, q, r).max() < 3e-6
    torch.testing.assert_close(fp4kit.geqrf(a)[0][:, : shape[2]].triu(), r)


@pytest.mark.gpu
def test_a_taller_matrix_goes_to_torch_and_says_so():
    a = torch.randn(300_000, 2, device="cuda")
    with pytest.warns(UserWarning, match="slower path.*rows"):
        assert torch.equal(fp4kit.qr(a).R, torch.linalg.qr(a).R)


def test_any_batch_axes_and_strides(any_device):
    big = torch.randn(3, 2, 90, 81, device=any_device)
    views = (
        big[0, 0],
        big[..., 1::2, 3:40],
        big.mT[..., :50],
        big[0, :, ::2, 1::3],
        big[0].mT[..., :20],
        big.transpose(0, 1),
        big[:1, :, :70],
    )
    for a in (*views, big[0, 0].expand(4, 90, 81), big[:0], big[..., :0], big.double()):
        for ours, theirs in ((fp4kit.geqrf, torch.geqrf), (fp4kit.qr, torch.linalg.qr)):
            torch.testing.assert_close(tuple(ours(a)), tuple(theirs(a)), atol=1e-3, rtol=0)
    out = tuple(torch.empty(0, device=any_device) for _ in range(2))
    assert fp4kit.geqrf(big, out=out).tau is out[1] and out[0].shape == big.shape
    assert fp4kit.qr(big, "complete").Q.shape == (3, 2, 90, 90)
    with pytest.raises(RuntimeError, match="at least 2 dim"):
        fp4kit.qr(big[0, 0, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(20, 20), (100, 70), (1500, 40)], ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_nan_spoils_only_its_matrix(shape, poison):
    a = torch.randn(3, *shape, device="cuda")
    wanted = (*fp4kit.geqrf(a), *fp4kit.qr(a))
    a[1, 5, 2] = poison
    torch.full((2**24,), torch.nan, device="cuda")  # what the workspace will be cut from
    for found, clean in zip((*fp4kit.geqrf(a), *fp4kit.qr(a)), wanted, strict=True):
        assert torch.equal(found[::2], clean[::2]) and found[1].isnan().any()


@pytest.mark.gpu
def test_it_runs_on_the_callers_stream_and_in_a_graph():
    a, graph = torch.randn(2, 1200, 70, device="cuda"), torch.cuda.CUDAGraph()
    wanted, source = fp4kit.qr(a), torch.zeros_like(a)
    with torch.cuda.graph(graph):
        found = fp4kit.qr(source)
    source.copy_(a)
    graph.replay(), graph.replay()
    assert torch.equal(found.Q, wanted.Q)


def test_the_gradient_formula_is_torchs():
    a = torch.randn(2, 7, 5, dtype=torch.float64, requires_grad=True)
    outputs = torch.linalg.qr(a)
    gradients = [torch.randn_like(each) for each in outputs]
    torch.testing.assert_close(
        qr_gradient(*outputs, *gradients), torch.autograd.grad(outputs, a, gradients)[0]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["eager", "compiled", "torch.func"])
def test_a_rotation_can_be_learned_through_qr(way):
    a, target = torch.randn(2, 2, 60, 40, device="cuda")

    def loss(a, qr=fp4kit.qr):
        return (qr(a)[0] * target).sum() + qr(a)[1].square().mean()

    wanted = torch.func.grad(loss)(a.double(), torch.linalg.qr)
    if way == "torch.func":
        found = torch.func.grad(loss)(a)
    else:
        function = (
            torch.compile(loss, backend="aot_eager", fullgraph=True) if way == "compiled" else loss
        )
        (found,) = torch.autograd.grad(function(a.requires_grad_()), a)
    torch.testing.assert_close(found.double(), wanted, atol=1e-4, rtol=0)


def test_random_rotations_depend_on_the_seed_alone(any_device):
    state = torch.get_rng_state()
    q = fp4kit.random_orthogonal(70, seed=5, batch=(2, 3), device=any_device)
    assert q.shape == (2, 3, 70, 70) and q.device.type == any_device.type
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(q.mT @ q, torch.eye(70).to(q).expand_as(q), atol=2e-6, rtol=0)
    torch.testing.assert_close(
        q.cpu(), fp4kit.random_orthogonal(70, 5, batch=(2, 3)), atol=1e-4, rtol=0
    )
    assert not torch.allclose(fp4kit.random_orthogonal(8, 5), fp4kit.random_orthogonal(8, 6))
    assert fp4kit.random_orthogonal(0, device=any_device).shape == (0, 0)
    with pytest.raises(ValueError, match="negative"):
        fp4kit.random_orthogonal(-1)


def test_random_rotations_are_haar_distributed(any_device):
    """Entries and determinants average zero, and the trace has the moments of a normal."""
    q = fp4kit.random_orthogonal(8, seed=1, batch=20_000, device=any_device).cpu()
    trace = q.diagonal(dim1=1, dim2=2).sum(1)
    assert q.mean(0).abs().max() < 0.012 and q.det().mean().abs() < 0.03
    assert abs(trace.square().mean() - 1) < 0.05 and abs(trace.pow(4).mean() - 3) < 0.3
