"""Stop strings alone, without a model."""

import random

import pytest

from jaxmind.text.tokenizer import Tokenizer
from jaxmind.text.transcript import Transcript
from tests.support import tokenizers


@pytest.fixture(scope="module")
def hf():
    return tokenizers.byte_level()


def transcript_for(hf, stops):
    special = {token: hf.decode([token]) for token in hf.all_special_ids}
    return Transcript(Tokenizer(hf).decode, hf.encode("a"), stops, special)


def stream(transcript, runs):
    """What each run of tokens lets out, and then the end."""
    pieces = []
    for run in runs:
        transcript.push(run)
        pieces.append(transcript.take())
        if transcript.stop:
            break
    transcript.close()
    return [*pieces, transcript.take()]


@pytest.mark.parametrize(
    ("fed", "shown", "stop"),
    [
        (["aE", "N", "D!b"], ["a", "", "", ""], "END"),
        (["aE", "Nx"], ["a", "ENx", ""], None),
        (["x\n\nyEND"], ["x", ""], "\n\n"),
        (["a\n", "EN"], ["a", "\n", "EN"], None),
        (["aE", "<s>", "ND"], ["a", "", "", ""], "END"),
        (["a\n", "<s>", "us", "er"], ["a", "", "", "", ""], "\n<s>user"),
        (["a\n", "<s>", "us", "a"], ["a", "", "", "\nusa", ""], None),
        (["a\n", "<s>", "us"], ["a", "", "", "\nus"], None),
        (["a</s>", "b</s>", "\n"], ["a", "b", "", ""], "</s>\n"),
    ],
)
def test_text_is_held_back_while_it_may_begin_a_stop(hf, fed, shown, stop):
    transcript = transcript_for(hf, ["END", "\n\n", "\n<s>user", "</s>\n"])
    runs = [hf.encode(text, add_special_tokens=False) for text in fed]
    assert (stream(transcript, runs), transcript.stop) == (shown, stop)


def test_broken_bytes_before_a_special_stop_stay_in_the_text(hf):
    tokens = [*hf.encode("a🦜", add_special_tokens=False)[:-1], hf.bos_token_id]
    transcript = transcript_for(hf, ["<s>"])
    assert "".join(stream(transcript, [tokens])) == hf.decode(tokens[:-1])
    assert transcript.cleared == len(tokens) - 1


def test_a_stop_counts_in_either_of_transformers_two_decodings(hf):
    rng, words = random.Random(0), ["a", "b", "EN", "<s>", "</s>"]

    def first_stop(said, stops):
        """How many words it takes, and the text before the stop."""
        for count in range(1, len(said) + 1):
            ids, cuts = hf.convert_tokens_to_ids(said[:count]), []
            shown, spelled = (hf.decode(ids, skip_special_tokens=skip) for skip in (True, False))
            for stop in stops:
                if stop in shown:
                    cuts.append(shown.partition(stop)[0])
                if stop in spelled:
                    cuts.append(spelled.partition(stop)[0].replace("<s>", "").replace("</s>", ""))
            if cuts:
                return count, min(cuts, key=len)
        return len(said), shown

    for _ in range(300):
        said = rng.choices(words, k=12)
        stops = ["".join(rng.choices([*words, "E", "N"], k=rng.randint(1, 3))) for _ in range(3)]
        transcript = transcript_for(hf, stops)
        text = "".join(stream(transcript, [[token] for token in hf.convert_tokens_to_ids(said)]))
        assert (transcript.pushed, text) == first_stop(said, stops), (said, stops)
        kept = hf.convert_tokens_to_ids(said[: transcript.cleared])
        assert hf.decode(kept, skip_special_tokens=True) + transcript.overhang == text
