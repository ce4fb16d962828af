"""Log-probabilities in the three shapes that clients expect."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

from jaxmind.protocol.token_text import TokenTexts

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts.
    top: dict[int, float]  # Likeliest first, and then the token itself if it is not among them.


def zip_logprobs(
    tokens: list[int], logprobs: list[float] | None, tops: list[dict[int, float]] | None
) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(
            token, _finite(logprob), {other: _finite(value) for other, value in top.items()}
        )
        for token, logprob, top in zip(tokens, logprobs or [], tops or [], strict=True)
    ]


def chat_logprobs(
    tokens: list[TokenLogprobs], count: int, token_texts: TokenTexts
) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        utf8 = token_texts.byte_values(token) or None
        return {"token": token_texts.text(token), "logprob": logprob, "bytes": utf8}

    content = [
        entry(token, logprob)
        | {"top_logprobs": [entry(*other) for other in islice(top.items(), count)]}
        for token, logprob, top in tokens
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(
    tokens: list[TokenLogprobs], offsets: list[int], count: int, token_texts: TokenTexts
) -> dict[str, Any]:
    def by_text(pairs: Iterable[tuple[int, float]]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in pairs:
            named.setdefault(token_texts.text(token), logprob)  # The likelier of equal texts wins.
        return named

    return {
        "tokens": [token_texts.text(each.token) for each in tokens],
        "token_logprobs": [each.logprob for each in tokens],
        "top_logprobs": [
            None if logprob is None else by_text([*islice(top.items(), count), (token, logprob)])
            for token, logprob, top in tokens
        ],
        "text_offset": offsets,
    }


def vllm_prompt_logprobs(
    tokens: list[TokenLogprobs], count: int, token_texts: TokenTexts
) -> list[dict[str, Any] | None]:
    def by_id(top: dict[int, float]) -> dict[str, Any]:
        return {
            str(token): {
                "logprob": logprob,
                "rank": rank if rank <= count else None,
                "decoded_token": token_texts.text(token),
            }
            for rank, (token, logprob) in enumerate(top.items(), 1)
        }

    return [None if logprob is None else by_id(top) for _, logprob, top in tokens]


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
