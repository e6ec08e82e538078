"""Rotate a weight before quantizing it, then learn a better rotation through QR.

python examples/rotate_weights.py
"""

import torch

import fp4kit

BLOCK = 32
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
# A few large input features, which take the whole range of their blocks' scales.
weight = torch.randn(512, 256, device=device)
weight[:, ::16] *= 8


def rotated(rotations: torch.Tensor) -> torch.Tensor:
    """Each block of input features by its own matrix. A layer's input must be turned alike."""
    blocks = weight.unflatten(1, (-1, BLOCK))
    return torch.einsum("nbi,bij->nbj", blocks, rotations).flatten(1)


def error(dense: torch.Tensor) -> torch.Tensor:
    """Its gradient pulls `dense` towards the FP4 values nearest to it."""
    nearest = fp4kit.quantize_tensor(dense.detach(), "mxfp4").dequantize(torch.float32)
    return (dense - nearest).norm() / dense.norm()


rotations = fp4kit.random_orthogonal(BLOCK, seed=0, batch=256 // BLOCK, device=device)
print(f"Error as it is: {error(weight):.4f}")
print(f"With random rotations: {error(rotated(rotations)):.4f}")

# Q of any matrix is orthogonal, so a plain optimizer can move that matrix freely.
free = rotations.clone().requires_grad_()
optimizer = torch.optim.Adam([free], lr=2e-3)
for _ in range(60):
    optimizer.zero_grad()
    error(rotated(fp4kit.qr(free)[0])).backward()
    optimizer.step()
print(f"With learned rotations: {error(rotated(fp4kit.qr(free)[0])):.4f}")
