"""Scripts in the style of LMDeploy 0.18's examples, with only the import and the model changed."""

import numpy as np
import pytest

from jaxmind import (
    GenerationConfig,
    PytorchEngineConfig,
    QuantPolicy,
    TurbomindEngineConfig,
    pipeline,
)
from tests.support import tokenizers
from tests.support.turbomind import small

HELLO = [{"role": "user", "content": "hello"}]


def cross_entropy(checkpoint, ids):
    return -checkpoint.logprobs(ids)[np.arange(len(ids) - 1), ids[1:]].mean()


def test_perplexity_of_what_a_tokenizer_returns(pipe, tiny):
    tokenizer = tokenizers.byte_level()
    ids = tokenizer.apply_chat_template(HELLO, return_dict=False)
    expected = pytest.approx([cross_entropy(tiny(), ids)], abs=1e-4)
    assert pipe.get_ppl(tokenizer.apply_chat_template(HELLO)) == expected
    assert pipe.get_ppl(tokenizer.apply_chat_template(HELLO, return_tensors="pt")) == expected

    texts, tokenizer.pad_token = ["ab", "a longer one"], "</s>"
    expected = pytest.approx([cross_entropy(tiny(), tokenizer.encode(t)) for t in texts], abs=1e-4)
    assert pipe.get_ppl([tokenizer(text) for text in texts]) == expected
    for side in ("left", "right"):
        padded = tokenizer(texts, padding=True, padding_side=side, return_tensors="np")
        assert pipe.get_ppl(padded) == expected
    with pytest.raises(ValueError, match="must have the shape of input_ids"):
        pipe.get_ppl({"input_ids": [1, 2, 3], "attention_mask": [1, 1]})
    with pytest.raises(ValueError, match="input_ids='abc' is invalid"):
        pipe.get_ppl({"input_ids": "abc"})


def test_the_pytorch_backend_with_raw_logprobs_and_a_prefix_cache(talker, tiny):
    backend_config = PytorchEngineConfig(
        session_len=128,
        max_batch_size=4,
        max_prefill_token_num=12,
        block_size=16,
        num_gpu_blocks=32,
        enable_prefix_caching=True,
        logprobs_mode="raw_logprobs",
    )
    gen_config = GenerationConfig(max_new_tokens=1, logprobs=3, ignore_eos=True)
    prompt = list(range(40))
    with pipeline(talker, backend_config=backend_config, decode_burst=3) as pipe:
        assert pipe.backend_config == small(enable_prefix_caching=True)
        first, again = (pipe(prompt, gen_config=gen_config) for _ in range(2))
    assert (first.cached_tokens, again.cached_tokens) == (0, 32)
    [token] = first.token_ids
    assert first.logprobs[0][token] == pytest.approx(tiny().logprobs(prompt)[-1, token], abs=1e-4)


def test_the_prompts_own_logprobs(pipe, tiny):
    prompt = list(range(30, 50))
    reference = tiny().logprobs(prompt)

    def scoring(start, count=0):
        return GenerationConfig(max_new_tokens=count, logprobs=1, logprob_start_len=start)

    for start in (0, 17, 19):
        response = pipe(prompt, scoring(start))
        assert (response.text, response.token_ids, response.finish_reason) == ("", [], "length")
        expected = [
            {token: row[token] for token in (int(row.argmax()), target)}
            for row, target in zip(reference[start:-1], prompt[start + 1 :], strict=True)
        ]
        assert response.logprobs == [pytest.approx(each, abs=1e-4) for each in expected]
        assert list(pipe.stream_infer(prompt, gen_config=scoring(start))) == [response]
    assert "use 0 to 19" in pipe(prompt, scoring(20)).error_message
    assert "needs max_new_tokens=0" in pipe(prompt, scoring(0, count=5)).error_message
    assert "not for a chat's turn" in pipe.chat("hi", gen_config=scoring(0)).response.error_message


def test_printing_a_response(pipe):
    choice = {"type": "choice", "choice": ["hi"]}
    response = pipe([1, 2], GenerationConfig(response_format=choice, output_logits="generation"))
    lines = str(response).splitlines()
    assert lines[:4] == [
        "text=hi",
        "input_token_len=2",
        "generate_token_len=2",
        'finish_reason="stop"',
    ]
    assert "logits.shape=(2, 331)" in lines
    assert "error_code=context_length_exceeded" in str(pipe([1] * 500))


def test_new_fields_pass_at_their_defaults():
    config = TurbomindEngineConfig(
        quant_policy=QuantPolicy.INT8, cache_prompt="auto", language_model_only=True
    )
    assert repr(config.engine_config("cpu", {}).quant_policy) == "8"
    assert GenerationConfig(return_ppl=False, logprob_start_len=-1) == GenerationConfig()


@pytest.mark.parametrize(
    ("record", "fields", "remedy"),
    [
        (GenerationConfig, {"return_ppl": True}, "call get_ppl"),
        (GenerationConfig, {"logprob_start_len": 0}, "needs logprobs"),
        (GenerationConfig, {"repetition_ngram_size": 4}, "repetition_penalty"),
        (TurbomindEngineConfig, {"cache_generation": "none"}, "leave it at 'auto'"),
        (TurbomindEngineConfig, {"gemm_input_dtype": "float8_e4m3"}, "quantization='fp8'"),
        (PytorchEngineConfig, {"adapters": {"a": 1}}, "use an adapter's folder"),
        (PytorchEngineConfig, {"block_size": 24}, "^block_size=24.*multiple of 16"),
        (PytorchEngineConfig, {"cache_max_entry_count": 40}, "above 0 and at most"),
    ],
)
def test_what_means_nothing_here_names_the_remedy(record, fields, remedy):
    with pytest.raises(ValueError, match=remedy):
        record(**fields)
