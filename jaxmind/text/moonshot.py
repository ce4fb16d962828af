"""Moonlight's tokenizer, without its repository's code, which does not import under transformers 5.

The repository has a tiktoken vocabulary. Only that code has the pattern that splits text.
"""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from jaxmind.validation import brief

VOCABULARY = "tiktoken.model"
_CLASSES = "tokenization_moonshot.TikTokenTokenizer", "tokenization_kimi.TikTokenTokenizer"
_ROLES = "bos_token", "eos_token", "pad_token", "unk_token"

# GPT-4o's pattern, except that Chinese characters stay apart and a slash joins no line break.
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_PATTERN = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def is_moonshot(folder: Path, config: dict[str, Any]) -> bool:
    """`config` is the folder's tokenizer_config.json."""
    code = str(config.get("auto_map"))
    return (folder / VOCABULARY).is_file() and any(name in code for name in _CLASSES)


def read_moonshot(folder: Path, config: dict[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast

    ranks, added = _read_ranks(folder / VOCABULARY), config.get("added_tokens_decoder") or {}
    _check_whole(ranks, first_added=min(map(int, added), default=len(ranks)))
    backend = _byte_pair_tokenizer(ranks)
    _add_tokens(backend, added)
    roles = {role: config[role] for role in _ROLES if config.get(role)}
    roles = {role: x["content"] if isinstance(x, dict) else x for role, x in roles.items()}
    if unlisted := [text for text in roles.values() if backend.token_to_id(text) is None]:
        raise ValueError(f"its added_tokens_decoder gives no id for {unlisted[0]}")
    file = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        name_or_path=str(folder),
        chat_template=file.read_text("utf-8") if file.is_file() else config.get("chat_template"),
        **roles,
    )


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Each line has a token in base64, and its id."""
    ranks = {}
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise _damaged(f"line {number} is {brief(line)}, not a token and its id") from None
    return ranks


def _check_whole(ranks: dict[bytes, int], first_added: int) -> None:
    """A file that was cut short still parses, and would split text into other tokens."""
    if len(ranks) != first_added:
        raise _damaged(
            f"it has {len(ranks):,} tokens, and the added tokens start at id {first_added:,}"
        )
    if missing := set(range(len(ranks))).difference(ranks.values()):
        raise _damaged(f"no token has the id {min(missing)}")


def _damaged(cause: str) -> ValueError:
    return ValueError(f"{VOCABULARY} is damaged or incomplete: {cause}; download it again")


def _byte_pair_tokenizer(ranks: dict[bytes, int]) -> Tokenizer:
    """tiktoken joins the two neighbours that give the lowest id, so every cut of a token into two
    others is a merge, in the order of the ids."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    characters = bytes_to_unicode()
    vocab = {token.decode("latin-1").translate(characters): i for token, i in ranks.items()}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    backend = Tokenizer(BPE(vocab, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex(_PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _add_tokens(backend: Tokenizer, listed: dict[str, dict[str, Any]]) -> None:
    """Added tokens get consecutive ids, so reserved ones fill the gaps between those listed."""
    ids = range(backend.get_vocab_size(), max(map(int, listed), default=0) + 1)
    entries = (listed.get(str(i), {"content": f"<|reserved_token_{i}|>"}) for i in ids)
    backend.add_tokens(
        [
            AddedToken(x["content"], special=x.get("special", True), normalized=False)
            for x in entries
        ]
    )
