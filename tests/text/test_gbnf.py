"""Each grammar must accept just what a regular expression, written for the same language, does."""

import re
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer

from jaxmind.text.gbnf import gbnf_to_lark

BYTES = LLTokenizer("byte")


def accepted(grammar, texts):
    start = LLMatcher(BYTES, LLMatcher.grammar_from_lark(gbnf_to_lark(grammar)), log_level=0)
    assert not start.get_error()
    for text in texts:
        matcher = start.deep_copy()
        if matcher.consume_tokens(list(text.encode())) and matcher.is_accepting():
            yield text


@pytest.mark.parametrize(
    ("grammar", "pattern", "alphabet"),
    [
        ('root ::= word "a"\nword ::= [ab]+', "[ab]+a", "abc"),
        ('root ::= ("a" | "ab") "bc"', "(a|ab)bc", "abc"),
        ('  root ::= "a"  # "c"\n    | "b" my-Rule\n\n  my-Rule ::=\n "#"?', "a|b#?", "abc#"),
        ('root ::= a A start\na ::= "a"\nA ::= "b"\nstart ::= "c"', "abc", "abc"),
        ('root ::= "a"{2} "b"{ 0, 1 } "c"{1,}', "aab?c+", "abc"),
        ('root ::= (| "a") ("b" |) "" "c"', "a?b?c", "abc"),
        (r'root ::= "\u00e9a" | "\x41\n" | "\U0001F99C" | "\"\\"', 'éa|A\n|🦜|"\\\\', 'éaA\n🦜"\\'),
        (r'root ::= [^"\\\x00-\x1F] [-/\]&&^]', r'[^"\\\n][-/\]&^]', '"\\\n-/]&^a'),
        ("root ::= [a-c-e] [x-]", r"[abce\-][x\-]", "abde-x"),
        ("root ::= . .", "(?s:..)", "a\né"),
        ('root ::= "(" ws root ")" | "x"\nws ::= " "*', r"x|\( *x\)|\(\(x\)\)", "() x"),
        ('root ::= list\nlist ::= list "," item | item\nitem ::= [ab]+', "[ab]+(,[ab]+)*", "ab,"),
    ],
)
def test_the_language_is_the_grammars(grammar, pattern, alphabet):
    sizes = range(6 if len(alphabet) < 5 else 3)
    texts = ["".join(letters) for size in sizes for letters in product(alphabet, repeat=size)]
    expected = [text for text in texts if re.fullmatch(pattern, text)]
    assert expected and list(accepted(grammar, texts)) == expected


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('main ::= "a"', "needs a rule named root"),
        ("root ::= other", "'other' is not defined"),
        ('root ::= "a"\nroot ::= "b"', "defined twice"),
        ('root ::= "a"\nb ::= "open', "line 2 is not GBNF"),
        ('"a" root ::= "b"', "line 1 is not GBNF"),
        (r"root ::= [\d]", r"no \\d"),
        (r'root ::= "\q"', r"no escape \\q"),
        (r'root ::= "\UFFFFFFFF"', "not a Unicode character"),
        (r"root ::= [\ud800]", "not a Unicode character"),
    ],
)
def test_a_bad_grammar_is_explained(grammar, message):
    with pytest.raises(ValueError, match=message):
        gbnf_to_lark(grammar)
