"""Where a thought is open, and the masks that lead from it to the answer."""

import pytest
from tokenizers import AddedToken

from jaxmind.response_format import read_response_format
from jaxmind.text.grammar import GrammarCompiler
from jaxmind.text.masks import allowed_tokens
from jaxmind.text.thinking import TAGS, ThoughtFinder
from jaxmind.text.tokenizer import Tokenizer
from tests.support import tokenizers

YES = {"type": "choice", "choice": ["yes"]}
DEEPSEEK_REPLY = "<\uff5cAssistant\uff5c>"


@pytest.fixture(scope="module", params=["plain text", "added tokens", "special tokens"])
def hf(request):
    hf = tokenizers.byte_level()
    hf.add_tokens([DEEPSEEK_REPLY, "\n\n"])
    if request.param != "plain text":
        special = request.param == "special tokens"
        tags = ("<think>", "</think>", "[THINK]", "[/THINK]")
        hf.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in tags])
    return hf


@pytest.mark.parametrize(
    ("prompt", "end_tag"),
    [
        ("<think>", "</think>"),
        ("Why? Think hard <think>\n\n ", "</think>"),
        ("[user]Why?\n[assistant]\n\n<think>Well, a <think> tag is", "</think>"),
        ("<think>a</think>b</s>c[THINK]So", "[/THINK]"),
        ("Why?", None),
        ("<think>\n\n</think>\n", None),
        ("<s>user\n<think>\n</s><s>assistant\n", None),
        (f"<think>\n{DEEPSEEK_REPLY}", None),
        ("[user]<think>\n[assistant]\n\n", None),
        ("Q: What does <think> mean? Or `[THINK]`?\nA:", None),
    ],
)
def test_a_thought_is_open_only_in_the_last_turn(hf, prompt, end_tag):
    thought = ThoughtFinder(Tokenizer(hf)).open_thought(hf.encode(prompt))
    assert (thought and thought.end_tag) == end_tag


@pytest.mark.parametrize("make", [tokenizers.byte_level, tokenizers.sentencepiece_like])
def test_a_long_prompt_is_decoded_only_where_a_tag_could_begin(make, monkeypatch):
    hf = make()
    hf.add_tokens([":<th", "a<b"])
    tokenizer, prose, sizes = Tokenizer(hf), "Is x < y[0], or a<b? " + "Well. " * 50, []
    finder, decode = ThoughtFinder(tokenizer), tokenizer.decode_with_special
    for tag, end_tag in TAGS.items():
        for rest in (prose, "🦜" * 4, "é🦜" * 4):
            assert finder.open_thought(hf.encode(f"{prose}A:{tag}\n{rest}")).end_tag == end_tag

    def counting(ids):
        sizes.append(len(ids))
        return decode(ids)

    monkeypatch.setattr(tokenizer, "decode_with_special", counting)
    assert finder.open_thought(hf.encode(prose)) is None
    assert sum(sizes) < len(hf.encode(prose)) / 4


def follow(hf, prompt, response_format, tokens):
    """The tokens allowed after these, each of which must be allowed itself."""
    compiler = GrammarCompiler(Tokenizer(hf), len(hf), {hf.eos_token_id})
    grammar = read_response_format(response_format)
    guide = compiler.guide(grammar, 0, compiler.thought_before(grammar, hf.encode(prompt)))
    for token in hf.encode(tokens, add_special_tokens=False) if isinstance(tokens, str) else tokens:
        assert allowed_tokens(guide)[token]
        guide.advance(token)
    return {hf.decode([token]) for token in allowed_tokens(guide).nonzero()[0].tolist()}


@pytest.mark.parametrize(("start", "end"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_the_grammar_starts_after_the_thought_and_a_few_blanks(hf, start, end):
    everything = {hf.decode([token]) for token in range(len(hf))}
    assert follow(hf, start, YES, "é <</thin yes") == everything - {"</s>"}
    assert follow(hf, start, YES, f"no<{end}") == {"y", " ", "\n", "\n\n"}
    assert follow(hf, start, YES, f"{end}\n\n\n") == {"y", " ", "\n"}
    assert follow(hf, start, YES, f"{end}\n\n\n\n") == {"y"}
    assert follow(hf, start, YES, f"{end}\n\ny") == {"e"}
    assert follow(hf, start + end[:3], YES, end[3:]) == {"y", " ", "\n", "\n\n"}


def test_an_answer_that_may_be_empty_still_waits_for_the_thought(hf):
    maybe = {"type": "regex_schema", "regex_schema": "a?"}
    assert "</s>" not in follow(hf, "<think>", maybe, "so")
    assert "</s>" in follow(hf, "<think>", maybe, "so</think>")


def test_no_token_runs_from_the_tag_into_the_answer():
    hf = tokenizers.byte_level()
    hf.add_tokens([">no", ">\n\n"])
    assert ">no" in follow(hf, "<think>", YES, "a")
    assert {">no", ">\n\n"} & follow(hf, "<think>", YES, "</think") == {">\n\n"}
    assert follow(hf, "<think>", YES, "</think>\n\n\n\n") == {"y"}


def test_a_grammar_that_describes_the_thinking_starts_at_once(hf):
    token = hf.get_added_vocab().get("</think>")
    for tag in ['"</think>"', *(["</think>", f"<[{token}]>"] if token else [])]:
        lark = {"type": "lark", "lark": f'start: "a" {tag} "b"'}
        assert follow(hf, "<think>", lark, "") == {"a"}
    regex = {"type": "regex_schema", "regex_schema": r"a\[/THINK\]b"}
    assert follow(hf, "[THINK]", regex, "") == {"a"}
    remark = {"type": "lark", "lark": '// After </think>.\nstart: "a"'}
    assert "b" in follow(hf, "<think>", remark, "")


@pytest.mark.parametrize("make", [tokenizers.gemma_like, tokenizers.phi_like])
def test_tokenizers_of_sentencepieces_kind(make):
    hf = make()
    start = len(hf.encode("<think>a"))
    tokens = hf.encode("<think>a if</think>")[start:]
    assert follow(hf, "<think>a", YES, tokens) - {"", " ", "  ", "\n", "\n\n"} == {"y"}
