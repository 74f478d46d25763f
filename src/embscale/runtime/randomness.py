"""Named random streams.

Each draw depends only on its seed, purpose and position, so tiling, sharding and resuming cannot change a result.
"""

import zlib

import numpy as np


def create_rng(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Return the generator for `seed`, `purpose` and `position`. Stored results depend on the spelling of `purpose`."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *position)))
