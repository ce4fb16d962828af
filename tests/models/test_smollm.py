"""A real checkpoint, from the hub."""

import pytest
from pydantic import BaseModel

from jaxmind import LLM, GenerationConfig, SamplingParams, pipeline
from tests.support.checkpoints import SMOLLM, Checkpoint
from tests.support.turbomind import small

pytestmark = [pytest.mark.optimised, pytest.mark.cpu_defaults]

STORY = "Once upon a time, in a village by the sea, there lived an old fisherman who kept a parrot."
PROMPTS = ["The capital of France is", "def fibonacci(n):\n", STORY, STORY + " Every morning, he"]
SETTINGS = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "kvcache_block_size": 16}
COUNT = 24


class City(BaseModel):
    city: str


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = Checkpoint(None, AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32))
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    # As one batch, since a step takes as long as reading the weights.
    batch = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    tokens = model.model.generate(**batch, max_new_tokens=COUNT, do_sample=False)
    return model, tokenizer, tokens[:, batch["input_ids"].shape[1] :].tolist()


def test_greedy_text_and_chat_under_chunking_hits_and_preemption(reference):
    model, tokenizer, expected = reference
    with LLM(SMOLLM, num_kvcache_blocks=6, **SETTINGS) as llm:
        outputs = llm.generate(PROMPTS, SamplingParams(0, COUNT))
        assert [output.token_ids for output in outputs] == expected
        assert [output.text for output in outputs] == tokenizer.batch_decode(
            expected, skip_special_tokens=True
        )
        assert llm.metrics().preemptions > 0
        assert llm.metrics().prefix_hit_tokens > 0

        conversation = [{"role": "user", "content": "What is the capital of Spain?"}]
        [reply] = llm.chat(conversation, SamplingParams(0, 40))

        [stopped] = llm.generate(["Hi"], SamplingParams(stop=["<|im_start|>"], logit_bias={1: 100}))
        assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([1], "", "stop")
        schema = {"type": "json_schema", "json_schema": {"schema": City.model_json_schema()}}
        [city] = llm.chat(conversation, SamplingParams(0, 40, response_format=schema))
        assert City.model_validate_json(city.text, extra="forbid").city == "Madrid"
    prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
    assert reply.prompt_token_ids == prompt
    assert reply.token_ids == model.greedy(prompt, 40)
    assert (reply.finish_reason, reply.token_ids[-1]) == ("stop", tokenizer.eos_token_id)


@pytest.fixture
def pipe():
    """With the shapes of the engine above, since each program of 30 layers takes seconds."""
    with pipeline(SMOLLM, small(session_len=96, cache_max_entry_count=6)) as pipe:
        yield pipe


def test_a_chat_equals_transformers_on_the_whole_history(reference, pipe):
    session, messages, hf = pipe.session(), [], pipe.tokenizer
    for question in ("What is the capital of Spain?", "And of France?"):
        messages.append({"role": "user", "content": question})
        prompt = hf.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        *reply, eos = reference[0].greedy(prompt, 40)
        response = pipe.chat(question, session).response
        assert (response.token_ids, eos) == (reply, hf.eos_token_id)
        assert (response.text, session.step) == (hf.decode(reply), len(prompt) + len(reply))
        messages.append({"role": "assistant", "content": response.text})

    showing = GenerationConfig(include_stop_str_in_output=True)
    other = pipe.chat("And of France?", pipe.chat(messages[0]["content"], None, showing), showing)
    assert other.conversation.tokens == [*prompt, *reply, eos]


@pytest.mark.parametrize(
    "settings",
    [
        {"tensor_parallel_size": 2, "async_scheduling": False},
        {"tensor_parallel_size": 4, "enforce_eager": True},
        {"tensor_parallel_size": 8},
    ],
    ids=str,
)
@pytest.mark.integration
def test_nine_heads_on_several_devices(reference, settings):
    with LLM(SMOLLM, num_kvcache_blocks=16, **SETTINGS, **settings) as llm:
        outputs = llm.generate(PROMPTS, SamplingParams(0, COUNT))
    assert [output.token_ids for output in outputs] == reference[2]


@pytest.mark.integration
def test_under_one_seed_prompts_that_are_alike_get_different_completions():
    prompts = [f"Story {i}: Yesterday I saw a" for i in range(32)]
    with LLM(SMOLLM, num_kvcache_blocks=16, **SETTINGS) as llm:
        outputs = llm.generate(prompts, SamplingParams(max_tokens=3, seed=0))
    assert len({output.text for output in outputs}) >= 30
