from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxmind.text.tokenizer import Tokenizer
from tests.support import tokenizers

TEXTS = ["a", "if a b 🦜" * 20]


def test_a_wrapped_tokenizer_and_its_owner_leave_each_other_alone():
    hf = tokenizers.sentencepiece_like()
    expected, hf.pad_token = hf(TEXTS)["input_ids"], "</s>"
    cut = {"padding": "max_length", "truncation": True, "max_length": 5}
    hf(TEXTS, **cut)
    before, tokenizer = hf.backend_tokenizer.to_str(), Tokenizer.wrap(hf)
    assert tokenizer.encode(TEXTS) == expected
    assert hf.backend_tokenizer.to_str() == before

    with ThreadPoolExecutor(1) as owner:
        theirs = owner.submit(lambda: [hf(TEXTS, **cut)["input_ids"] for _ in range(100)])
        assert [tokenizer.encode(TEXTS) for _ in range(100)] == [expected] * 100
    assert {len(ids) for batch in theirs.result() for ids in batch} == {5}
    hf.add_tokens(["if a"])
    assert tokenizer.encode(TEXTS) == expected


def test_only_a_transformers_tokenizer_can_be_wrapped():
    from transformers import LlamaTokenizer

    for other in ("gpt2", None, tokenizers.byte_level().backend_tokenizer, LlamaTokenizer):
        with pytest.raises(ValueError, match="use a transformers tokenizer"):
            Tokenizer.wrap(other)
    with pytest.raises(ValueError, match="LlamaTokenizer has no vocabulary"):
        Tokenizer.wrap(LlamaTokenizer())
