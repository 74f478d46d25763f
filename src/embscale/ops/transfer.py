"""Host-to-device transfer of a step's index arrays."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNED = 4  # int32 values in 16 bytes; Triton compiles a separate kernel for unaligned addresses


def upload_arrays(arrays: Sequence[NDArray[np.int32]], device: torch.device) -> list[Tensor]:
    """Return `arrays` as contiguous tensors on `device`, using one non-blocking copy."""
    if device.type == "cpu":
        return [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
    parts = [part for array in arrays for part in (array.ravel(), np.zeros(-array.size % _ALIGNED, array.dtype))]
    pieces = torch.from_numpy(np.concatenate(parts)).to(device, non_blocking=True).split([*map(len, parts)])
    return [piece.view(array.shape) for piece, array in zip(pieces[::2], arrays, strict=True)]
