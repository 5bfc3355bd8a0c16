"""Random attention over a cache, and the check of any kernel against the definition."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from lowvram.generation.attention import on_kernel
from lowvram.generation.store import Store

KINDS = [(torch.float32,) * 2, (torch.float32, torch.float16), (torch.float16,) * 2, (torch.bfloat16,) * 2]


@dataclass(frozen=True)
class Case:
    dtypes: tuple = KINDS[0]  # of the query and of the cache
    int8: bool = False
    batch: int = 1
    kv_heads: int = 2
    group: int = 1
    queries: int = 1
    tokens: int = 100
    skipped: float = 0.0  # the share of tokens before the first
    widths: tuple = (64, 64)
    masked: bool = False
    cap: float = 0.0
    sinks: bool = False


def cases(tokens, widths=((28, 28), (64, 64), (80, 32))):
    one = st.sampled_from
    return st.builds(
        Case, dtypes=one(KINDS), int8=st.booleans(), batch=one([1, 2]), kv_heads=one([1, 2]), group=one([1, 3, 8]),
        queries=one([1, 1, 3]), tokens=one(tokens), skipped=one([0, 0.3, 0.9]), widths=one(widths),
        masked=st.booleans(), cap=one([0.0, 2.0]), sinks=st.booleans(),
    )  # fmt: skip


def by_definition(query, keys, values, seen, scale, cap=0.0, sinks=None, bias=None):
    """In float64. A query that sees nothing gets NaN."""
    group = query.shape[1] // keys.shape[1]
    keys, values = (states.cpu().double().repeat_interleave(group, 1) for states in (keys, values))
    scores = query.cpu().double() @ keys.mT * scale
    scores = ((scores / cap).tanh() * cap if cap else scores) + (0 if bias is None else bias.cpu())
    shares = scores.masked_fill(~seen.cpu(), -torch.inf).exp() if seen is not None else scores.exp()
    total = shares.sum(-1, keepdim=True) + (0 if sinks is None else sinks.cpu().double().exp()[:, None, None])
    return (shares / total @ values).transpose(1, 2)


def filled(states, dtype, int8, spare=70):
    """A store whose unused rows hold NaN."""
    batch, heads, tokens, width = states.shape
    store = Store.empty((batch, heads, tokens + spare, width), dtype, int8, states.device)
    store.floats.fill_(torch.nan), store.ranges.fill_(torch.nan)
    for part in states.split(50, 2):
        store.append(part)
    store.floats[:, :, store.count - store.sealed :] = torch.nan
    return store


def check(case, attend, device="cpu", causal=False):
    torch.manual_seed(case.tokens)
    dtype, first, heads = case.dtypes[0], int(case.tokens * case.skipped), case.kv_heads * case.group
    query = torch.randn(case.batch, case.queries, heads, case.widths[0]).to(device, dtype).transpose(1, 2)
    states = (torch.randn(case.batch, case.kv_heads, case.tokens, width) + torch.randn(width) for width in case.widths)
    stores = [filled(part.to(device, dtype), case.dtypes[1], case.int8) for part in states]
    seen = (torch.rand(case.batch, 1, case.queries, case.tokens - first) < 0.6).to(device) if case.masked else None
    sinks = torch.randn(heads).to(device, dtype) if case.sinks else None
    result = on_kernel(attend, query, *stores, first, seen, 0.15, case.cap, sinks)
    if causal:
        seen = torch.arange(first, case.tokens) <= torch.arange(case.tokens - case.queries, case.tokens)[:, None]
    held = (store.read(slice(None), slice(first, case.tokens), query.device, torch.float32) for store in stores)
    expected = by_definition(query, *held, seen, 0.15, case.cap, sinks).nan_to_num(0.0)
    assert result.dtype == dtype
    tolerance = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 6e-2}[dtype]
    torch.testing.assert_close(result.cpu().double(), expected, rtol=tolerance, atol=tolerance)
