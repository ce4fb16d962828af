"""Repositories whose only tokenizer is Mistral's tekken.json."""

import base64
import json

import pytest

from jaxmind.text.chat import ChatTemplate
from jaxmind.text.tokenizer import Tokenizer
from tests.support import tokenizers
from tests.text.test_tokenizer_loading import TEKKEN_PATTERN

CONTROLS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
RESERVED = 10  # The pieces' ids start here.
PIECES = [*(bytes([byte]) for byte in range(256)), b"ab", b" ab", b"12", b"unused"]
TEKKEN = {
    "config": {
        "pattern": TEKKEN_PATTERN,
        "default_vocab_size": RESERVED + len(PIECES) - 1,
        "default_num_special_tokens": RESERVED,
    },
    "vocab": [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode()}
        for rank, piece in enumerate(PIECES)
    ],
    "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(CONTROLS)],
}
TEMPLATE = "{{ bos_token }}[INST]{{ messages[0].content }}[/INST]"
CHAT = [{"role": "user", "content": "ab</s>"}]


@pytest.fixture(autouse=True)
def without_mistral_common(monkeypatch):
    module = "transformers.integrations.mistral.tokenizer"
    monkeypatch.setattr(f"{module}.is_mistral_common_available", lambda: False)


def load(folder, tekken=TEKKEN):
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return Tokenizer.load(folder, trust_remote_code=False)


def ids(*pieces):
    return [RESERVED + PIECES.index(piece) for piece in pieces]


def test_text_is_split_by_the_files_pattern_after_a_bos(tmp_path):
    tokenizer, expected = load(tmp_path), ids(b"ab", b" ab", b"1", b"2", b"\xc3", b"\xa9")
    assert tokenizer.encode(["ab ab12é"]) == [[1, *expected]]
    assert tokenizer.decode([1, *expected, 2]) == "ab ab12é"
    assert (tokenizer.eos_id, tokenizer.size) == (2, RESERVED + 259)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE})),
    ],
)
def test_a_template_beside_it_is_used(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    tokenizer = load(tmp_path)
    [prompt] = tokenizer.encode([ChatTemplate(tokenizer).render(CHAT)], add_special_tokens=False)
    assert prompt == [1, 3, *ids(b"ab", b"<", b"/", b"s", b">"), 4]


def test_a_chat_without_a_template_says_where_to_get_one(tmp_path):
    with pytest.raises(ValueError, match=r"no chat template.*chat_template.jinja.*mistral-common"):
        ChatTemplate(load(tmp_path)).render(CHAT)


def test_tokenizer_json_wins(tmp_path):
    tokenizers.byte_level().save_pretrained(tmp_path)
    assert load(tmp_path).vocab == tokenizers.byte_level().get_vocab()


def test_a_damaged_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"tekken.json has no 'config'"):
        load(tmp_path, {"vocab": []})
