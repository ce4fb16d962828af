import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxmind.text.chat import ChatTemplate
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


def test_a_template_in_its_own_file_and_a_bos_that_is_an_object(tmp_path):
    tokenizers.sentencepiece_like().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": "<s>", "special": True},
        "clean_up_tokenization_spaces": True,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text(tokenizers.TEMPLATE)
    tokenizer = Tokenizer.load(tmp_path, trust_remote_code=False)
    rendered = ChatTemplate(tokenizer).render([{"role": "user", "content": "a ."}])
    assert rendered == "<s>[user]a .\n[assistant]\n\n"
    assert tokenizer.decode(*tokenizer.encode(["a ."])) == "a ."


def test_a_tokenizer_in_python_decodes_as_lmdeploy_does():
    from transformers import ByT5Tokenizer

    tokenizer = Tokenizer.wrap(ByT5Tokenizer(extra_ids=0))
    [ids] = tokenizer.encode(["a</s>b"], add_special_tokens=False)
    assert tokenizer.decode([*ids, 10**6]) == "ab"
    assert tokenizer.decode_with_special(ids) == "a</s>b"
    assert tokenizer.decode_with_special(ids, spaced=True) == "a </s> b"
    assert tokenizer.encode_openings(["a"]) == [ids[:1]]
