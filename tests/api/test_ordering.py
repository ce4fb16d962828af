import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.api.ordering import longest_first
from tests.support.checkpoints import SMALL, random_prompts


def order(prompts, limits):
    return longest_first(
        [(p, SamplingParams(max_tokens=n)) for p, n in zip(prompts, limits, strict=True)]
    )


def test_long_answers_go_first_and_equal_ones_keep_their_order():
    assert order(list("abcde"), [5, 9, 5, None, 9]) == [3, 1, 4, 0, 2]
    assert order([[1], [2], [3]], [7, 7, 7]) == [0, 1, 2]
    assert order([np.arange(3), "text"], [1, 2]) == [0, 1]


def test_questions_about_one_document_stay_together():
    prompts = [f"{'Read this. ' * 20}{document * 100} {ask}" for document in "xy" for ask in "ab"]
    assert order(prompts, [4, 50, 2, 90]) == [2, 3, 0, 1]


def test_outputs_and_errors_follow_the_callers_order(tiny):
    prompts, limits = random_prompts(5, 9, 3, 7, 4, 6), [1, 2, 3, 4, 5, 6]
    params = [SamplingParams(0, limit, ignore_eos=True) for limit in limits]
    with LLM(tiny().folder, **SMALL) as llm:
        outputs = llm.generate(prompts, params)
        first, *_ = llm.stream(prompts, params)
        with pytest.raises(ValueError, match="prompt 1 "):
            llm.generate([[1], [], [2]], params[:3])
    assert [output.token_ids for output in outputs] == list(map(tiny().greedy, prompts, limits))
    assert first.index in (2, 3, 4, 5)  # Four run at a time.
