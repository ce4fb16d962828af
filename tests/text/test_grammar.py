"""Masks alone, without a model."""

import random
import sys

import numpy as np
import pytest
from tokenizers import decoders, normalizers, pre_tokenizers

from jaxmind.response_format import read_response_format
from jaxmind.text.grammar import GrammarCompiler
from jaxmind.text.guide import GrammarError
from jaxmind.text.masks import allowed_tokens, fill_masks
from jaxmind.text.thinking import Thought
from jaxmind.text.tokenizer import Tokenizer
from tests.support import tokenizers

TEXTS = [
    *(" if a", "a\n\nb  c", "🦜", "<0x41>", "zebra"),
    *("<s>a</s>", "<eos>b", "<table> x", "</think> \n a", "<|end|> a", "<é>    b"),
    "e\u0301 \u2126",  # NFC, which Qwen's tokenizers apply, changes both.
]


def normalising():
    hf = tokenizers.byte_level()
    hf.backend_tokenizer.normalizer = normalizers.NFC()
    hf.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    hf.add_tokens(["<é>", "    ", "zebra"])
    return hf


def walk(compiler, vocab, response_format):
    """Any tokens that the masks allow, up to the grammar's end."""
    guide = compiler.guide(read_response_format(response_format), 0)
    masks, tokens, rng = np.zeros((1, -(-vocab // 32)), np.int32), [], random.Random(0)
    while not tokens or not guide.advance(tokens[-1]):
        fill_masks({0: guide}, masks)
        allowed = np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little"))
        assert len(allowed) > 0 and allowed.max() < vocab
        tokens.append(int(rng.choice(allowed)))
    return tokens


@pytest.mark.parametrize("surplus", [-1, 0, 40], ids="logits less tokens: {}".format)
@pytest.mark.parametrize("make", [normalising, tokenizers.gemma_like, tokenizers.phi_like])
def test_a_grammar_can_force_any_text(make, surplus):
    hf = make()
    vocab, prompt = len(hf) + surplus, hf.encode("a")
    compiler, before = (
        GrammarCompiler(Tokenizer(hf), vocab, {hf.eos_token_id}),
        len(hf.decode(prompt, True)),
    )
    for text in TEXTS:
        tokens = walk(compiler, vocab, {"type": "choice", "choice": [text]})
        assert hf.decode(prompt + tokens, skip_special_tokens=True)[before:] == text


def test_grammars_spell_added_tokens_as_text_or_name_them():
    hf = tokenizers.byte_level()
    hf.add_tokens(["<think>"])
    hf.add_special_tokens({"pad_token": "<pad>"})
    compiler = GrammarCompiler(Tokenizer(hf), len(hf), {hf.eos_token_id})
    spelled = walk(compiler, len(hf), {"type": "regex_schema", "regex_schema": "<think>a"})
    assert hf.decode(spelled, skip_special_tokens=True) == "<think>a"
    named = walk(compiler, len(hf), {"type": "lark", "lark": 'start: <think> "a" <pad>'})
    assert named == hf.convert_tokens_to_ids(["<think>", "a", "<pad>"])
    compiler.guide(
        read_response_format({"type": "json_schema", "json_schema": {"schema": True}}), 0
    )


def test_each_fault_is_one_line(monkeypatch):
    hf = tokenizers.sentencepiece_like()
    tokenizer, eos = Tokenizer(hf), {hf.eos_token_id}
    unclosed = read_response_format({"type": "regex_schema", "regex_schema": "("})
    with pytest.raises(GrammarError, match=r"\Aresponse_format is invalid: .*unclosed group\Z"):
        GrammarCompiler(tokenizer, len(hf), eos).guide(unclosed, 0)
    with pytest.raises(ValueError, match="needs an end-of-sequence token"):
        GrammarCompiler(tokenizer, len(hf), set())
    hf.backend_tokenizer.decoder = decoders.Metaspace()
    with pytest.raises(ValueError, match="needs a byte-level tokenizer"):
        GrammarCompiler(tokenizer, len(hf), eos)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ValueError, match="pip install llguidance"):
        GrammarCompiler(tokenizer, len(hf), eos)


@pytest.mark.parametrize(
    ("template", "thought", "forced"),
    [
        (r"{{ '<think>\n\n</think>' }}", "a", "\n</think>"),
        ("<think>\n</think>", "a", "\n</think>"),
        ("<think>\n</think>", "a\n", "</think>"),
        ("<think>\n</think>", "a</th", "ink>"),
        ("<think></think>", "a", "</think>"),
    ],
)
def test_a_budget_ends_the_thought_as_the_template_would(template, thought, forced):
    hf = tokenizers.byte_level()
    hf.chat_template = template
    compiler = GrammarCompiler(Tokenizer(hf), len(hf), {hf.eos_token_id})
    guide, tokens = compiler.budget_guide(Thought("<think>", "</think>", thought), 0), []
    while guide.preamble.is_thinking:
        [token] = allowed_tokens(guide).nonzero()[0].tolist()
        guide.advance(token)
        tokens.append(token)
    assert hf.decode(tokens) == forced
