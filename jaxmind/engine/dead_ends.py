"""Says why no token could be sampled. The device reports only that none was."""

import numpy as np

from jaxmind.errors import GrammarError, RequestError
from jaxmind.sampling.constraints import MAX_PHRASE_LEN, Constraints
from jaxmind.scheduling.sequence import Sequence
from jaxmind.text.guide import Guide
from jaxmind.text.masks import allowed_tokens

_BANS = (
    "bad_words, bad_token_ids, allowed_token_ids, generation_config.json's suppress_tokens and "
    "the stops that min_tokens holds back"
)


def explain_dead_end(seq: Sequence) -> RequestError:
    """The sequence must have left the scheduler."""
    assert seq.settings
    vocab, guide = int(seq.settings.vocab), seq.guide
    if isinstance(guide, Guide):
        guide.check()
    allowed = allowed_tokens(guide)[:vocab] if guide else np.ones(vocab, bool)
    if guide and not allowed.any():
        return GrammarError(
            f"{guide.field} cannot be followed: it demands EOS, or a token that the model lacks, "
            "before its end; leave that token out"
        )
    if seq.constraints:
        banned = _banned(seq.constraints, seq)
        allowed[banned[banned < vocab]] = False
    if allowed.any():
        return RequestError(
            "no token could be sampled: the logits are not finite, which float16 or a "
            "logits_processor can cause",
            "internal_error",
        )
    if guide:
        return GrammarError(
            f"{guide.field} allows only tokens that are banned: remove some of {_BANS}"
        )
    message = f"bans leave no token to sample: remove some of {_BANS}"
    return RequestError(message, "all_tokens_banned")


def _banned(constraints: Constraints, seq: Sequence) -> np.ndarray:
    """The tokens that `constrain` bans at the end of the sequence."""
    tokens, values, until, phrases, _, excluded = map(np.asarray, constraints)
    output = [-1] * MAX_PHRASE_LEN + seq.tokens[len(seq.request.prompt) :]
    leads, lasts = phrases[:, :-1], phrases[:, -1]
    begun = ((leads == -1) | (leads == output[1 - MAX_PHRASE_LEN :])).all(axis=1)
    is_ban = (values == -np.inf) & (len(seq.tokens) < until)
    omitted = np.flatnonzero(np.unpackbits(excluded.view(np.uint8), bitorder="little"))
    return np.concatenate([tokens[is_ban], lasts[begun & (lasts >= 0)], omitted])
