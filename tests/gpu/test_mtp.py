"""A head that is trained on the CPU drafts with the kernels, in bfloat16."""

import pytest

from jaxmind import LLM, SamplingParams
from tests.support.compiles import compilations
from tests.support.mtp import MTP, pattern_prompts, save_trained
from tests.support.speculation import drafts_of

pytestmark = [pytest.mark.gpu, pytest.mark.warm_up]

KERNEL_HEADS = {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
SETTINGS = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 128}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_trained(tmp_path_factory.mktemp("mtp"), **KERNEL_HEADS)


@pytest.mark.parametrize("quant_policy", [0, 8])
def test_nearly_all_drafts_are_accepted(trained, quant_policy):
    """The pattern leaves no near ties, so the tokens are those of float32."""
    prompts = pattern_prompts(6, 21, 37)
    settings = SETTINGS | {"quant_policy": quant_policy, "num_kvcache_blocks": 8}
    with LLM(trained.folder, dtype="bfloat16", speculative_config=MTP, **settings) as llm:
        with compilations() as seen, drafts_of(llm) as drafts:
            outputs = llm.generate(prompts, SamplingParams(0, 40))
            outputs += llm.generate(prompts[:1], SamplingParams(0, 40))
        assert not seen and llm.metrics().kernel_backend == "hopper"
    expected = [trained.greedy(prompt, 40) for prompt in (*prompts, prompts[0])]
    assert [output.token_ids for output in outputs] == expected
    assert drafts.accepted > 0.9 * drafts.proposed > 0
