"""Damps and factors a Hessian, H = X^T X over a layer's inputs X, however singular it is."""

import torch
from torch import Tensor

DAMPING = 0.01
NOT_FINITE = "its inputs hold NaN or infinity. If the model overflows float16, use bfloat16."
_INDEFINITE = "the Hessian is not positive semidefinite: it should be inputs.T @ inputs"


def check_hessian(hessian: Tensor, columns: int) -> None:
    if not isinstance(hessian, Tensor) or not hessian.is_floating_point():
        raise TypeError(f"the Hessian must be a float tensor, not {type(hessian).__name__}")
    if hessian.shape != (columns, columns):
        raise ValueError(f"the Hessian must be [{columns}, {columns}], not {list(hessian.shape)}")
    if not (hessian.amin().isfinite() and hessian.amax().isfinite()):
        raise ValueError("the Hessian holds NaN or infinity")
    if hessian.diagonal().amin() < 0:
        raise ValueError(_INDEFINITE)


def typical_energy(energies: Tensor) -> Tensor:
    """The mean, without the few features that may be a million times the rest. Never zero."""
    live = energies[energies > 0]
    return live.minimum(100 * live.median()).mean() if len(live) else energies.new_ones(())


def ridge(energies: Tensor) -> Tensor:
    """What a damping of 1 adds to a Hessian with this diagonal.

    The plain mean would let a few huge features drown the rest. The typical energy alone would let
    the rest be bent far out of shape for their sake. The last term keeps float32 precise.
    """
    typical = typical_energy(energies)
    return typical.sqrt() * energies.mean().maximum(typical).sqrt() + DAMPING * energies


def damped_cholesky(hessian: Tensor) -> Tensor:
    """Lower L, with L L^T = H + a small diagonal. H's diagonal is overwritten."""
    diagonal = hessian.diagonal()
    energies = diagonal.clone()
    for damping in (DAMPING, 10 * DAMPING, 100 * DAMPING):
        diagonal.copy_(energies + damping * ridge(energies))
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            return factor
    raise ValueError(_INDEFINITE)
