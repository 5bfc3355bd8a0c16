"""Top-p sampling that sorts only the likeliest tokens. A whole vocabulary takes a CPU 4 ms or more for each row."""

from typing import Any

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

NUCLEUS = 512  # tokens, which nearly always hold `top_p` of the probability


class TopP(TopPLogitsWarper):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.is_cpu:  # the question below would make the host wait for a card
            return super().__call__(input_ids, scores)
        values, indices = scores.topk(min(NUCLEUS, scores.shape[1]))
        short = (values - scores.logsumexp(1, keepdim=True)).exp().cumsum(1) < self.top_p
        counts = (short.sum(1, keepdim=True) + 1).clamp_min(self.min_tokens_to_keep)
        if counts.max() > values.shape[1]:
            return super().__call__(input_ids, scores)
        values = values.masked_fill(torch.arange(values.shape[1]) >= counts, self.filter_value)
        return torch.full_like(scores, self.filter_value).scatter_(1, indices, values)


def quicker(processor: Any) -> Any:
    if type(processor) is not TopPLogitsWarper:
        return processor
    return TopP(processor.top_p, processor.filter_value, processor.min_tokens_to_keep)
