import numpy as np
import pytest
import torch
from reference import BLOCK, FORMATS, block_scales, dense, error
from rounding import E2M1, as_rounded, nearest

from fp4kit import quantize_tensor
from fp4kit.quantize.moments import Moments, Sample
from fp4kit.quantize.transforms import block_rotation, fit_transform, fold_inverse, multiply_blocks

N, K = 48, 128


def inputs(tokens=2000):
    """Correlated features of uneven size, as a model's are."""
    mixing = torch.randn(K, K) * torch.logspace(0, -2, K)[:, None]
    return torch.randn(tokens, K) @ mixing * (torch.rand(K) + 0.3)


def output_error(quantized, weight, x):
    return error(x.double() @ dense(quantized).T, x @ weight.T)


def textbook_gptq(weight, hessian, scales, size):
    """In float64 with an explicit inverse, a column at a time, under given scales."""
    energy = np.diag(hessian)
    inverse = np.linalg.inv(hessian + np.diag(0.01 * (energy.mean() + 0.01 * energy)))
    blocks = energy.reshape(-1, size).sum(1).repeat(size)
    weight, result = weight.copy(), np.zeros_like(weight)
    for column in np.lexsort((-energy, -blocks)):
        scale = scales[:, column // size]
        result[:, column] = nearest(weight[:, column] / scale, E2M1) * scale
        shares = inverse[column] / inverse[column, column]
        weight -= np.outer(weight[:, column] - result[:, column], shares)
        inverse -= np.outer(inverse[:, column], shares)
    return result


@pytest.mark.parametrize("format", FORMATS)
def test_it_rounds_as_textbook_gptq_does(format, any_device):
    weight, x = torch.randn(N, K), inputs()
    hessian = x.T @ x
    found = quantize_tensor(weight.to(any_device), format, hessian=hessian)
    arrays = (each.double().numpy() for each in (weight, hessian))
    wanted = textbook_gptq(*arrays, block_scales(found), BLOCK[format])
    # One near tie changes the rest of its row.
    assert np.isclose(dense(found), wanted).all(1).sum() >= N - 2
    assert hessian.equal(x.T @ x)


@pytest.mark.parametrize("format", FORMATS)
def test_the_hessian_and_the_search_each_lower_the_output_error(format, any_device):
    weight, x = torch.randn(4 * N, K), inputs()
    plain, feedback, both = (
        output_error(quantize_tensor(weight.to(any_device), format, method, hessian=h), weight, x)
        for method, h in [("search", None), ("nearest", x.T @ x), ("search", x.T @ x)]
    )
    assert both < feedback < 0.7 * plain


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["zero", "rank one", "few tokens", "dead", "twins", "outlier"])
def test_a_singular_hessian_gives_a_sound_result(format, kind, any_device):
    weight, x = torch.randn(N, K), inputs({"rank one": 1, "few tokens": 20}.get(kind, 500))
    if kind in ("zero", "dead"):
        x[:, : K if kind == "zero" else 40] = 0
    elif kind == "twins":
        x[:, 64:] = x[:, :64]
    elif kind == "outlier":
        x[0, :50] = 1e6
    found = quantize_tensor(weight.to(any_device), format, hessian=x.T @ x)
    # Inputs that calibration never saw must still get about the right weights.
    assert error(dense(found), weight) < 0.25
    assert error(dense(found)[:, :40], weight[:, :40]) < 0.25
    if kind != "zero":
        plain = quantize_tensor(weight, format)
        assert output_error(found, weight, x) < output_error(plain, weight, x)


def test_the_scale_of_the_operands_does_not_matter():
    weight, x = torch.randn(N, K), inputs()
    wanted = quantize_tensor(weight, "mxfp4", hessian=x.T @ x)
    for factor in (2.0**-80, 2.0**80):
        found = quantize_tensor(weight * factor, "mxfp4", hessian=x.T @ x * factor)
        assert found.codes.equal(wanted.codes)
    huge = x.T @ x * 2.0 ** (127 - (x.T @ x).max().log2().ceil().item())  # whose sums overflow
    assert quantize_tensor(weight, "mxfp4", hessian=huge).codes.equal(wanted.codes)
    given = quantize_tensor(weight, "nvfp4", hessian=x.T @ x, global_scale=0.25)
    assert given.global_scale == 0.25 and error(dense(given), weight) < 0.25


@pytest.mark.parametrize(
    ("hessian", "message"),
    [
        (torch.eye(K + 1), rf"must be \[{K}, {K}\]"),
        (torch.full((K, K), torch.nan), "NaN"),
        (-torch.eye(K), "not positive semidefinite"),
        (torch.ones(K, K) - 0.99 * torch.eye(K), "not positive semidefinite"),
    ],
)
def test_a_bad_hessian_is_refused(hessian, message):
    with pytest.raises(ValueError, match=message):
        quantize_tensor(torch.randn(N, K), "nvfp4", hessian=hessian)


@pytest.mark.parametrize("rows", [N, 2 * K])  # drift is summed over outputs, and over inputs
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_corrected_weight_undoes_a_distortion_of_the_inputs(rows, dtype, any_device):
    weight, x = torch.randn(rows, K), torch.randn(8000, K).to(dtype)
    distorted = x @ (torch.eye(K) + 0.03 * torch.randn(K, K)).to(dtype)
    moments = Moments(weight.to(any_device))
    for pair in zip(distorted.split(3000), x.split(3000), strict=True):
        moments.add(Sample(*(each.to(any_device) for each in pair)))
    distorted, wanted = distorted.float(), x.float() @ weight.T
    assert error(moments.hessian(), distorted.double().T @ distorted.double()) < 1e-4
    assert error(distorted @ weight.T, wanted) > 0.3
    assert error(distorted @ moments.corrected_weight().cpu().T, wanted) < 0.05


def test_the_corrected_weight_makes_up_a_shortfall_on_the_tokens_that_matter():
    weight, missing, x = torch.randn(N, K), torch.randn(N, K), torch.randn(8000, K)
    importance = (torch.arange(8000) % 2)[:, None].float()
    moments = Moments(weight)
    moments.add(Sample(x, x, x @ missing.T * (2 * importance - 1), importance))
    assert error(moments.corrected_weight(), weight + missing) < 0.05


@pytest.mark.parametrize("format", FORMATS)
def test_a_few_tokens_are_not_overfitted(format):
    weight, x = torch.randn(4 * N, K), torch.randn(2000, K)
    moments = Moments(weight)
    moments.add(Sample(x[:64], x[:64]))
    shrunk, raw, plain = (
        output_error(quantize_tensor(weight, format, hessian=hessian), weight, x[64:])
        for hessian in (moments.shrunk_hessian(), moments.hessian(), None)
    )
    assert shrunk < 1.05 * plain < 0.9 * raw


@pytest.mark.parametrize("format", FORMATS)
def test_transforms_keep_the_product_and_a_fitted_one_rounds_best(format):
    weight, x = torch.randn(N, K), torch.randn(2000, K)
    x[:, ::13] *= 30
    errors = []
    for matrices in (block_rotation(BLOCK[format], 0), fit_transform([weight], [x], BLOCK[format])):
        new_x, new_weight = multiply_blocks(x, matrices), fold_inverse(weight, matrices)
        assert error(new_x @ new_weight.T, x @ weight.T) < 1e-5
        errors.append(
            error(as_rounded(new_x, format) @ as_rounded(new_weight, format).T, x @ weight.T)
        )
    assert errors[1] < 0.75 * errors[0]


def test_a_global_scale_that_does_not_suit_the_weight_is_not_passed_over():
    matrix = torch.randn(8, 64) * 0.02
    for scale, harm in ((448 * 6 / matrix.abs().max(), "flushes"), (1e-7, "clips")):
        with pytest.warns(UserWarning, match=f"{harm} this weight"):
            quantize_tensor(matrix, "nvfp4", global_scale=scale)
    for scale in (1e-50, 1e39):
        with pytest.raises(ValueError, match="positive and finite in float32"):
            quantize_tensor(matrix, "nvfp4", global_scale=scale)
