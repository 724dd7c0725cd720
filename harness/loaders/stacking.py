"""`default_collate` in a worker: it stacks tensors into a block, and not into new memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate_tensor_fn

from harness.loaders.blocks import LARGE, BlockPool, storage_over


@dataclass(frozen=True)
class BlockStacker:
    """Takes the place of torch's `collate_tensor_fn`, and gives the same tensor."""

    pool: BlockPool

    def __call__(self, items: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
        first = items[0]
        is_dense = first.layout == torch.strided and not (first.is_nested or first.is_quantized)
        if not (is_dense and first.is_cpu and first.numel()) or os.getpid() != self.pool.pid:
            return collate_tensor_fn(items, collate_fn_map=collate_fn_map)
        nbytes = sum(item.numel() for item in items) * first.element_size()
        if nbytes >= LARGE:
            storage = self.pool.take(nbytes)
        else:
            storage = storage_over(np.empty(nbytes, np.uint8))
        out = first.new(storage).resize_(len(items), *first.size())
        return torch.stack(list(items), 0, out=out)
