"""Small linear systems, as multistep schedulers solve them: Gaussian elimination in float64, in a fixed order."""

import torch
from torch import Tensor

from .. import UnsupportedOp
from ..rules import round_to, rule


def _eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Solve `a @ x = b`, and return x, the LU factors, the pivots and `info`, as LAPACK reports them.

    The pivots count from 1. `info` is the position of the first zero pivot, also from 1, or 0 if there is none.
    """
    if a.is_complex() or not a.numel():
        raise UnsupportedOp("complex or empty systems")
    size, batch = a.shape[-1], torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    work = torch.cat([x.double().expand(*batch, size, -1) for x in (a, b)], -1)
    pivots = []
    for i in range(size):  # Forward elimination, with partial pivoting.
        pivots.append(work[..., i:, i].abs().argmax(-1) + i)
        best = pivots[-1][..., None, None].expand(*batch, 1, work.shape[-1])
        row = work.gather(-2, best)
        work.scatter_(-2, best, work[..., i : i + 1, :].clone())
        work[..., i : i + 1, :] = row
        work[..., i + 1 :, i : i + 1] /= row[..., i : i + 1]
        work[..., i + 1 :, i + 1 :] -= work[..., i + 1 :, i : i + 1] * row[..., i + 1 :]
    factors, x = work[..., :size], work[..., size:]
    for i in reversed(range(size)):  # Back substitution.
        x[..., i : i + 1, :] /= factors[..., i : i + 1, i : i + 1]
        x[..., :i, :] -= factors[..., :i, i : i + 1] * x[..., i : i + 1, :]
    zero = factors.diagonal(0, -2, -1) == 0
    info = (zero.int().argmax(-1) + 1) * zero.any(-1)
    return round_to(x, a.dtype).contiguous(), round_to(factors, a.dtype), torch.stack(pivots, -1).int() + 1, info.int()


@rule("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    if not left:
        raise UnsupportedOp("left=False")
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x, factors, pivots, info = _eliminate(a, b[..., None] if is_vector else b)
    if factors.shape != a.shape:  # `a` was broadcast against `b`, but the LU results must have its own batch shape.
        _, factors, pivots, info = _eliminate(a, a[..., :0])
    if check_errors:
        torch.ops.aten._linalg_check_errors(info, "torch.linalg.solve_ex", is_matrix=a.ndim == 2)
    if is_vector:
        x = x[..., 0]
    return x, factors, pivots, info


@rule("linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    a = a.triu() if upper else a.tril()
    if unitriangular:
        a.diagonal(0, -2, -1).fill_(1)
    return _eliminate(a, b)[0]
