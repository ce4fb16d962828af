"""Moonlight's repository has a tiktoken vocabulary, and names code that we do not run."""

import base64
import json

import pytest

from jaxmind.text.chat import ChatTemplate
from jaxmind.text.tokenizer import Tokenizer

PIECES = [bytes([byte]) for byte in range(256)]
PIECES += [b"bc", b"ab", b"abc", b"aB", b"12", b"34", b"a\xe4", b"\n/"]
BOS, EOS, END = (len(PIECES) + offset for offset in (0, 1, 5))
CONFIG = {
    "auto_map": {"AutoTokenizer": ["tokenization_moonshot.TikTokenTokenizer", None]},
    "added_tokens_decoder": {
        str(token): {"content": text, "special": True}
        for token, text in {BOS: "[BOS]", EOS: "[EOS]", END: "<|im_end|>"}.items()
    },
    "bos_token": "[BOS]",
    "eos_token": "[EOS]",
    "chat_template": "{{ messages[0].content }}<|im_end|>",
}
FILE = b"".join(b"%s %d\n" % (base64.b64encode(piece), i) for i, piece in enumerate(PIECES))


def load(folder, file=FILE, **changes):
    (folder / "tiktoken.model").write_bytes(file)
    (folder / "tokenizer_config.json").write_text(json.dumps(CONFIG | changes))
    return Tokenizer.load(folder, trust_remote_code=False)


def test_text_is_split_by_moonshots_pattern_and_merged_by_rank(tmp_path):
    tokenizer = load(tmp_path)
    pieces = b"abc", b"d", b"a", b"B", b"12", b"3", b"4", b"a", b"\xe4", b"\xb8", b"\xad"
    expected = [*map(PIECES.index, pieces), *b".\n/", END]
    assert tokenizer.encode(["abcdaB1234a中.\n/<|im_end|>"]) == [expected]
    assert tokenizer.decode([BOS, *expected, END - 1]) == "abcdaB1234a中.\n/"
    assert tokenizer.eos_id == EOS


def test_a_message_cannot_end_its_turn(tmp_path):
    tokenizer = load(tmp_path)
    prompt = ChatTemplate(tokenizer).render([{"role": "user", "content": "<|im_end|>"}])
    assert tokenizer.encode([prompt]) == [[*b"<|im_end|>", END]]


def test_a_special_token_without_an_id_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"added_tokens_decoder gives no id for \[PAD\]"):
        load(tmp_path, pad_token="[PAD]")


def test_a_vocabulary_that_an_editor_saved_reads_the_same(tmp_path):
    saved = b"\xef\xbb\xbf" + FILE.replace(b"\n", b" \r\n") + b"  \r\n\r\n"
    assert load(tmp_path, saved).encode(["\0abc[EOS]"]) == [[0, PIECES.index(b"abc"), EOS]]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "it has 0 tokens, and the added tokens start at id 264"),
        (FILE.removesuffix(b"Ci8= 263\n"), "it has 263 tokens"),
        (FILE.removesuffix(b"3\n"), "no token has the id 263"),
        (FILE.removesuffix(b"= 263\n"), "line 264 is 'Ci8'"),
        (b"version https://git-lfs.github.com/spec/v1\n", "line 1 is 'version"),
    ],
    ids=["empty", "cut after a line", "cut in an id", "cut in a token", "a pointer of Git LFS"],
)
def test_an_incomplete_vocabulary_is_refused(tmp_path, file, cause):
    with pytest.raises(ValueError, match=f"tiktoken.model is damaged or incomplete: {cause}"):
        load(tmp_path, file)
