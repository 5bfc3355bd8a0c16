"""`test_instruction_sets.py` runs this file again under the other instruction sets."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lowvram.cpu_kernels.attention import attend, attend_causally
from lowvram.generation.attention import on_kernel
from tests.support.attention_cases import cases, check, filled


@settings(max_examples=120)
@given(cases(tokens=(1, 2, 63, 64, 65, 130, 700), widths=((28, 28), (64, 64), (80, 32), (256, 256))))
def test_it_agrees_with_the_definition(case):
    check(case, attend)


@given(cases(tokens=(1, 9, 64, 130, 300)), st.sampled_from([0.02, 0.3, 0.77, 1]))
def test_a_prompt_agrees_with_the_definition(case, share):
    queries = max(1, int(share * (case.tokens - int(case.tokens * case.skipped))))
    case = replace(case, queries=queries, masked=False, cap=0.0, sinks=False)
    check(case, lambda *given: attend_causally(*given[:5], None), causal=True)


def test_the_number_of_threads_changes_no_bit():
    query, store = torch.randn(1, 4, 1, 64), filled(torch.randn(1, 2, 900, 64), torch.float16, int8=True)
    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(on_kernel(attend, query, store, store, 0, None, 0.1, 0.0, None))
    torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize("where", ["keys", "values"])
def test_a_value_that_overflowed_the_cache_shows_in_the_result(where):
    states = {name: torch.ones(1, 1, 5, 16) for name in ("keys", "values")}
    states[where][0, 0, 2, 3] = 1e6
    keys, values = (filled(part, torch.float16, int8=False) for part in states.values())
    assert not on_kernel(attend, torch.ones(1, 1, 1, 16), keys, values, 0, None, 1.0, 0.0, None).isfinite().all()
