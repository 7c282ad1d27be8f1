"""Sources of batches other than a `DataLoader`, and a sampler for several workers."""

from ._batches import Batches
from ._sampler import ShardedSampler

__all__ = ["Batches", "ShardedSampler"]
