"""Bytes that compress as a model's KV does."""

import numpy as np


def fill_with_bfloat16(rows: np.ndarray) -> None:
    """Gives each row normally distributed values."""
    generator = np.random.default_rng()
    for row in rows:
        values = generator.standard_normal(row.nbytes // 2, np.float32)
        row.view(np.uint16)[:] = values.view(np.uint16)[1::2]
