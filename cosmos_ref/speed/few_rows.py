"""A CPU bfloat16 matmul for inputs with few rows, which reads the weights as fast as memory delivers them."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

Four = tuple[np.float32, np.float32, np.float32, np.float32]


def fits(weight: Tensor) -> bool:
    """Return whether the kernel can take `weight`, and whether that is worthwhile.

    The kernel reads pairs of bfloat16 values as 32-bit words, and computes four outputs at once. Below a million
    weights, compiling it would take longer than it saves.
    """
    outputs, inputs = weight.shape
    is_word_aligned = weight.is_contiguous() and not (inputs % 2 or weight.storage_offset() % 2)
    return outputs * inputs >= 1 << 20 and not outputs % 4 and is_word_aligned


@cache
def _kernel(height: int) -> Callable[[np.ndarray, np.ndarray, int], np.ndarray]:
    """Build the numba kernel. Its inner loop keeps four output sums in registers for each of `height` (1 or 2) rows."""
    threads = torch.get_num_threads()
    import numba

    # This starts numba's thread pool, which resets the OpenMP thread count that torch shares.
    max_threads = numba.get_num_threads()
    torch.set_num_threads(threads)
    any_order = {"reassoc", "contract"}

    @numba.njit(fastmath=any_order)
    def halves(pair: np.uint32) -> tuple[np.float32, np.float32]:
        """Unpack a word's two bfloat16 values. Each is the upper half of a float32."""
        return np.uint32(pair << 16).view(np.float32), np.uint32(pair & 0xFFFF0000).view(np.float32)

    @numba.njit(fastmath=any_order)
    def add(sums: Four, words: tuple[np.uint32, ...], even: np.float32, odd: np.float32) -> Four:
        a, b, c, d = halves(words[0]), halves(words[1]), halves(words[2]), halves(words[3])
        return (
            sums[0] + a[0] * even + a[1] * odd,
            sums[1] + b[0] * even + b[1] * odd,
            sums[2] + c[0] * even + c[1] * odd,
            sums[3] + d[0] * even + d[1] * odd,
        )

    @numba.njit(fastmath=any_order, parallel=True, nogil=True)
    def product(x: np.ndarray, pairs: np.ndarray, threads: int) -> np.ndarray:
        rows = -(-len(x) // height) * height
        evens, odds = np.empty((rows, x.shape[1]), np.float32), np.empty((rows, x.shape[1]), np.float32)
        for row in range(rows):
            for k in range(x.shape[1]):
                evens[row, k], odds[row, k] = halves(x[min(row, len(x) - 1), k])
        out = np.empty((rows, len(pairs)), np.float32)
        quarter = len(pairs) // 4  # Four distant rows at once keep four streams of reads in flight.
        numba.set_num_threads(min(threads, max_threads))
        for i in numba.prange(quarter):
            w0, w1, w2, w3 = pairs[i], pairs[i + quarter], pairs[i + 2 * quarter], pairs[i + 3 * quarter]
            for row in range(0, rows, height):
                even, odd, zero = evens[row:], odds[row:], np.float32(0)
                s0 = s1 = (zero, zero, zero, zero)
                for k in range(len(w0)):
                    words = w0[k], w1[k], w2[k], w3[k]
                    s0 = add(s0, words, even[0, k], odd[0, k])
                    s1 = add(s1, words, even[1, k], odd[1, k]) if height > 1 else s1
                for r in range(height):
                    for j in range(4):
                        out[row + r, i + j * quarter] = (s0, s1)[r][j]
        return out[: len(x)]

    return product


def product(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` in float32, for bfloat16 operands."""
    if x.shape[1:] != weight.shape[1:]:  # The kernel checks no bounds.
        raise ValueError(f"cannot apply a weight of shape {[*weight.shape]} to {[*x.shape]}")
    words = x.clone(memory_format=torch.contiguous_format).view(torch.uint32).numpy(), weight.view(torch.uint32).numpy()
    return torch.from_numpy(_kernel(2 if len(x) > 1 else 1)(*words, torch.get_num_threads()))
