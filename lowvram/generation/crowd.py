"""One decoding step for several sequences, each with a cache of its own, so that they can come and go."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowvram.planning.tracing import cache_argument


@torch.inference_mode()
def step(model: Any, tokens: Sequence[int], caches: Sequence[Any]) -> Tensor:
    """Adds a token to each cache, and returns the logits [sequences, vocabulary]. No cache is empty or has padding."""
    rows = (
        model(input_ids=torch.tensor([[token]], device=model.device), use_cache=True, **{cache_argument(model): cache})
        for token, cache in zip(tokens, caches, strict=True)
    )
    return torch.cat([row.logits[:, -1] for row in rows])
