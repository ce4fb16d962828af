"""The reference is the tokenizers library reading tokenizer.json, whatever class is named."""

import json
import logging
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend

from jaxmind.text.tokenizer import Tokenizer
from tests.support import tokenizers
from tests.support.checkpoints import SMOLLM

TEXTS = ["Two small cats", "if a b", "It's 12345.\n\n1. camelCase  2", "e\u0301 🦜", "a</s>if END!"]
GPT4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# As mistral-common's tekken_240911.json states it.
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture(autouse=True)
def hear_transformers(monkeypatch):
    import transformers  # noqa: F401  It sets up its logger when it is imported.

    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)


def repository(folder, backend, label, model_type="llama", **config):
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": label, "bos_token": "<s>", "eos_token": "</s>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    model = {"model_type": model_type, "transformers_version": "4.43.0"}
    (folder / "config.json").write_text(json.dumps(model))
    return folder


def assert_follows(tokenizer, reference):
    for add in (True, False):
        expected = [reference.encode(text, add_special_tokens=add).ids for text in TEXTS]
        assert tokenizer.encode(TEXTS, add_special_tokens=add) == expected
    assert [tokenizer.decode(ids) for ids in expected] == reference.decode_batch(expected)


def large_byte_level(pattern, control_tokens, size=0):
    """With 1,000 control tokens, it is laid out as Tekken is. Its merges show the pattern."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    controls = ["<unk>", "<s>", "</s>", *(f"<SPECIAL_{i}>" for i in range(3, control_tokens))]
    merges = [("l", "C"), ("1", "2"), ("'", "s")]
    pieces = [*controls, *map(bytes_to_unicode().get, range(256)), *map("".join, merges)]
    pieces += [f"filler{i}" for i in range(len(pieces), size)]
    backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(controls[:3])
    return backend


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "GPT2Tokenizer"])
def test_smollm_under_another_label_and_its_own(tmp_path, label):
    for name in ("tokenizer.json", "config.json"):
        shutil.copy(hf_hub_download(SMOLLM, name), tmp_path)
    config = json.loads(Path(hf_hub_download(SMOLLM, "tokenizer_config.json")).read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": label}))
    tokenizer = Tokenizer.load(tmp_path, trust_remote_code=False)
    assert_follows(tokenizer, Backend.from_file(str(tmp_path / "tokenizer.json")))
    assert (tokenizer.eos_id, tokenizer.size) == (2, 49152)
    assert tokenizer.hf.chat_template == config["chat_template"]


@pytest.mark.parametrize(
    ("kind", "label", "model_type"),
    [
        (tokenizers.byte_level, "LlamaTokenizerFast", "llama"),
        (tokenizers.byte_level, "LlamaTokenizerFast", "qwen2"),
        (tokenizers.byte_level, "LlamaTokenizer", "qwen3"),
        (tokenizers.byte_level, "LlamaTokenizer", "mistral"),
        (tokenizers.byte_level, "PreTrainedTokenizerFast", "qwen2"),
        (tokenizers.byte_level, "GPT2Tokenizer", "phi3"),
        (tokenizers.sentencepiece_like, "Qwen2Tokenizer", "qwen2"),
        (tokenizers.sentencepiece_like, "GemmaTokenizer", "gemma3_text"),
        (tokenizers.phi_like, "LlamaTokenizer", "phi3"),
    ],
)
def test_the_file_decides_and_the_config_still_adds_to_it(tmp_path, kind, label, model_type):
    reference = kind().backend_tokenizer
    size = reference.get_vocab_size()
    added = {str(size): {"content": "<tool>", "special": True, "normalized": False}}
    config = {"added_tokens_decoder": added, "chat_template": tokenizers.TEMPLATE}
    tokenizer = Tokenizer.load(repository(tmp_path, reference, label, model_type, **config), False)
    assert_follows(tokenizer, reference)
    assert tokenizer.encode(["<tool>"], add_special_tokens=False) == [[size]]
    assert tokenizer.size == size + 1  # The class's own default tokens have not been added.
    assert tokenizer.eos_id == reference.token_to_id("</s>")
    assert tokenizer.hf.chat_template == tokenizers.TEMPLATE


def test_no_space_is_put_before_a_text_unless_the_file_says_so(tmp_path):
    reference = tokenizers.sentencepiece_like().backend_tokenizer
    reference.normalizer = normalizers.Replace(" ", "▁")
    repository(tmp_path, reference, "LlamaTokenizer")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    tokenizer = Tokenizer.load(tmp_path, trust_remote_code=False)
    assert_follows(tokenizer, reference)
    assert (tokenizer.hf.bos_token, tokenizer.hf.eos_token) == ("<s>", "</s>")


@pytest.mark.parametrize(
    "config", [{"legacy": True}, {"legacy": False}, {"add_prefix_space": False}]
)
def test_llamas_own_flags_keep_their_meaning(tmp_path, caplog, config):
    from transformers import AutoTokenizer

    backend = tokenizers.sentencepiece_like().backend_tokenizer
    hf = AutoTokenizer.from_pretrained(repository(tmp_path, backend, "LlamaTokenizer", **config))
    texts = [*TEXTS, " if", "<s>if"]
    for tokenizer in (Tokenizer.load(tmp_path, trust_remote_code=False), Tokenizer.wrap(hf)):
        assert tokenizer.encode(texts) == hf(texts)["input_ids"]
    assert not [record for record in caplog.records if record.name.startswith("jaxmind")]


def test_a_family_that_transformers_does_not_know_has_its_tokenizer_read(tmp_path):
    backend = tokenizers.byte_level().backend_tokenizer
    folder = repository(tmp_path, backend, "FutureTokenizer", "family_of_the_future")
    assert_follows(Tokenizer.load(folder, False), backend)


def test_a_class_that_agrees_with_the_file_is_kept(tmp_path):
    hf = tokenizers.gemma_like()
    hf.save_pretrained(tmp_path)
    tokenizer = Tokenizer.load(tmp_path, trust_remote_code=False)
    assert type(tokenizer.hf) is type(hf)
    assert_follows(tokenizer, Backend.from_file(str(tmp_path / "tokenizer.json")))


def test_a_garbled_tokenizer_is_refused_even_after_it_was_saved(tmp_path):
    from transformers import LlamaTokenizer

    garbled = LlamaTokenizer(tokenizers.byte_level().get_vocab(), [])
    with pytest.raises(ValueError, match=r"byte-level vocabulary.*give its folder or hub id"):
        Tokenizer.wrap(garbled)
    garbled.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"copy tokenizer\.json from the original"):
        Tokenizer.load(tmp_path, trust_remote_code=False)


def test_a_callers_tokenizer_that_departs_from_its_file_is_reported(tmp_path, caplog):
    from transformers import Qwen2Tokenizer

    repository(tmp_path, large_byte_level(GPT4_PATTERN, 3), "Qwen2Tokenizer")
    Tokenizer.wrap(Qwen2Tokenizer.from_pretrained(tmp_path))
    assert f"does not split text as {tmp_path / 'tokenizer.json'} defines" in caplog.text


@pytest.mark.parametrize(
    ("control_tokens", "right_pattern"),
    [(1000, TEKKEN_PATTERN), (3, GPT4_PATTERN)],
    ids=["tekken", "another vocabulary"],
)
def test_only_tekken_gets_tekkens_pattern(tmp_path, caplog, control_tokens, right_pattern):
    stored = large_byte_level(
        GPT4_PATTERN, control_tokens, size=100_001
    )  # transformers would warn.
    repository(tmp_path, stored, "LlamaTokenizerFast", "mistral")
    tokenizer = Tokenizer.load(tmp_path, trust_remote_code=False)
    assert_follows(tokenizer, large_byte_level(right_pattern, control_tokens))
    assert "regex" not in caplog.text


def test_a_callers_tekken_is_corrected_in_our_copy_alone(caplog):
    from transformers import PreTrainedTokenizerFast

    wrong, right = (large_byte_level(pattern, 1000) for pattern in (GPT4_PATTERN, TEKKEN_PATTERN))
    assert_follows(Tokenizer.wrap(PreTrainedTokenizerFast(tokenizer_object=right)), right)
    assert not caplog.text
    hf = PreTrainedTokenizerFast(tokenizer_object=wrong)
    assert_follows(Tokenizer.wrap(hf), right)
    assert "fix_mistral_regex=True" in caplog.text
    assert hf.encode("camelCase") == wrong.encode("camelCase").ids != right.encode("camelCase").ids
