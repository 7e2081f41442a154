"""Token sequences as padded batches, which is the plain twin of packing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

#: The label of a token that carries no loss, as in transformers.
IGNORE = -100

Batch = dict[str, Tensor]


def pad(sequences: Sequence[Any], value: int, *, left: bool = False) -> Tensor:
    """Sequences of integers as the rows of one tensor."""
    width = max(map(len, sequences))
    padded = np.full((len(sequences), width), value, dtype=np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        start = width - len(sequence) if left else 0
        row[start : start + len(sequence)] = sequence
    return torch.from_numpy(padded)


def padded_inputs(sequences: Sequence[Any], pad_id: int, *, left: bool = False) -> Batch:
    mask = pad([np.ones(len(sequence)) for sequence in sequences], 0, left=left)
    return {"input_ids": pad(sequences, pad_id, left=left), "attention_mask": mask}
