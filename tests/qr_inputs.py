"""Hard inputs for a QR, and its two residuals. The tests and the benchmark share them."""

import torch

EPSILON = torch.finfo(torch.float32).eps


def families(rows, columns, device):
    """One matrix of each kind, by name."""
    a, quarter = torch.randn(rows, columns, device=device), columns // 4
    kinds = {name: a.clone() for name in ("zero columns", "repeated columns", "tiny columns")}
    kinds["zero columns"][:, columns - quarter :] = 0
    kinds["repeated columns"][:, columns - quarter :] = (
        a[:, :quarter] + 1e-5 * a[:, columns - quarter :]
    )
    kinds["tiny columns"][:, columns // 2 :] *= 4 * EPSILON
    kinds |= {
        "dense": a,
        "upper triangular": a.triu(),
        "diagonal": a.triu().tril(),
        "banded": a.triu(-5).tril(5),
        "one shared column": torch.randn(rows, 1, device=device) + 1e-4 * a,
        "scaled rows": a * torch.logspace(0, -4, rows, device=device)[:, None],
    }
    decades = torch.logspace(0, -4, columns, device=device)
    kinds |= {f"{name}, scaled columns": each * decades for name, each in kinds.items()}
    return kinds | {"1e-25": a * 1e-25, "1e25": a * 1e25, "zero": a * 0, "ones": torch.ones_like(a)}


def residuals(a, q, r):
    """|R - Q^T A| / |A| and |Q^T Q - I|, in 1-norms and float64: [2, *batch]."""
    a, q, r = a.double(), q.double(), r.double()

    def norm(x):
        return torch.linalg.matrix_norm(x, 1)

    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    return torch.stack([norm(r - q.mT @ a) / norm(a).clamp(min=1e-300), norm(q.mT @ q - identity)])


def geqrf_residuals(a, h, tau):
    q = torch.linalg.householder_product(h.double(), tau.double())
    return residuals(a, q, h[..., : a.shape[-1], :].triu())


def allowed(torchs, columns):
    """torch's own result may be NaN, which then excuses nothing."""
    return (8 * torchs).nan_to_num(0, 0).clamp(min=(4 + 0.1 * columns) * EPSILON)
