"""Loads a transformers tokenizer that splits text as it was split in the model's training.

transformers 5 takes only the vocabulary from tokenizer.json. It takes the splitting rules from the
tokenizer class that the repository names. Many repositories name a class whose rules differ from
their file's, so the loaded tokenizer is checked against the file.
"""

import copy
import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from jaxmind.text.moonshot import is_moonshot, read_moonshot
from jaxmind.validation import brief

logger = logging.getLogger(__name__)

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_CONFIG, _TEKKEN = "tokenizer_config.json", "tekken.json"

# A text that the common normalizers and split patterns all treat differently. It has no special
# token and no leading space, because for those Llama's `legacy` flag is right to override
# tokenizer.json.
_PROBE = (
    "It's HE'LL camelCase  12345 6.7\n\n8.\t(x)/\n/y, end.\r\n\n   a_b "
    "e\u0301 \u00e9 \ufb01\u00a0\uff21 你好abc नमस्ते 🦜 "
)

# From tekken.json, which Mistral's models with large vocabularies were trained with.
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT4_PATTERN_START = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|"


def read_tokenizer(folder: Path, trust_remote_code: bool, *, native: bool) -> Any | None:
    """None if the folder has no tokenizer. With `native`, `SentencePieceTokenizer` reads
    tokenizer.model, in place of the repository's code."""
    if not any((folder / name).is_file() for name in (*_VOCABULARIES, _CONFIG, _TEKKEN)):
        return None
    _silence_transformers()
    try:
        if native:
            from jaxmind.text.sentencepiece import SentencePieceTokenizer

            hf = SentencePieceTokenizer.from_pretrained(folder, trust_remote_code=False)
        elif _has_only_tekken(folder):
            hf = _convert_tekken(folder)
        elif is_moonshot(folder, config := _read_config(folder)):
            hf = read_moonshot(folder, config)
        else:
            hf = _read_with_transformers(folder, trust_remote_code)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise ValueError(f"cannot load the tokenizer in {folder}: {error}") from error
    if _lacks_vocabulary(hf):
        raise ValueError(f"the tokenizer in {folder} has no vocabulary: add its tokenizer.json")
    if _misreads_byte_level_vocabulary(hf):
        raise ValueError(
            f"the tokenizer in {folder} has a byte-level vocabulary with another kind's rules, so "
            "its ids and text would be wrong: copy tokenizer.json from the original model"
        )
    if _restore_tekken_pattern(hf):
        logger.info("Splitting text with Mistral's own pattern, as fix_mistral_regex does")
    return hf


def missing_template_remedy(hf: Any) -> str:
    remedy = "use generate with a plain prompt, or put a chat_template.jinja beside the tokenizer"
    if str(hf.init_kwargs.get("vocab_file")).endswith(_TEKKEN):
        return f"{remedy}. {_TEKKEN} holds none, but mistral-common supplies one if it is installed"
    return remedy


def copy_tokenizer(original: object) -> Any:
    """A checked copy of a tokenizer that the caller has loaded."""
    _silence_transformers()
    from transformers import PreTrainedTokenizerBase

    if not isinstance(original, PreTrainedTokenizerBase):
        raise ValueError(
            f"tokenizer={brief(original)} is invalid: use a transformers tokenizer, "
            "such as AutoTokenizer.from_pretrained returns"
        )
    name = type(original).__name__
    remedy = "give its folder or hub id as tokenizer=, or load it with PreTrainedTokenizerFast"
    if name == "MistralCommonBackend":
        raise ValueError(f"a {name} is not supported: load it with mistral_format=False")
    if _lacks_vocabulary(original):
        raise ValueError(f"this {name} has no vocabulary: load it with from_pretrained")
    try:
        hf = copy.deepcopy(original)
    except Exception as error:  # A step written in Python cannot be serialised.
        raise ValueError(f"cannot copy this {name}: {error}") from error
    if _misreads_byte_level_vocabulary(hf):
        raise ValueError(
            f"this {name} has a byte-level vocabulary with another kind's rules, so its ids and "
            f"text would be wrong: {remedy}"
        )
    if _restore_tekken_pattern(hf):
        logger.warning(
            "This %s does not split text as Mistral's models expect. The engine's copy is "
            "corrected: load yours with fix_mistral_regex=True to get the same ids",
            name,
        )
    elif (path := find_beside(hf, "tokenizer.json")) and _differs_from_file(path, hf):
        logger.warning(
            "This %s does not split text as %s defines, so some ids may be wrong: %s",
            name,
            path,
            remedy,
        )
    return hf


def _read_with_transformers(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # mistral_format=False: with mistral-common installed, transformers would otherwise choose a
    # tokenizer that has no chat template. fix_mistral_regex=False: that fix decides by config.json,
    # so it would also change vocabularies that do not need it.
    hf = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=trust_remote_code, mistral_format=False, fix_mistral_regex=False
    )
    path = folder / "tokenizer.json"
    if not (path.is_file() and _differs_from_file(path, hf)):
        return hf
    logger.info("Following tokenizer.json, from which %s departs", type(hf).__name__)
    exact = PreTrainedTokenizerFast.from_pretrained(
        folder, fix_mistral_regex=False, padding_side=hf.padding_side
    )
    # Some repositories do not name BOS and EOS, and rely on their class's defaults. Keep those.
    for role, token in hf.special_tokens_map.items():
        if role not in exact.special_tokens_map and token in exact.added_tokens_encoder:
            setattr(exact, role, token)
    return exact


def _read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / _CONFIG).read_bytes()) if (folder / _CONFIG).is_file() else {}


def _has_only_tekken(folder: Path) -> bool:
    """Whether the vocabulary is in Mistral's own format, and in none of transformers'."""
    has_another = any((folder / name).is_file() for name in _VOCABULARIES)
    return (folder / _TEKKEN).is_file() and not has_another


def _convert_tekken(folder: Path) -> Any:
    from transformers.integrations.mistral import convert_tekken_tokenizer

    config = _read_config(folder)
    has_file = (folder / "chat_template.jinja").is_file()  # That wins, and transformers reads it.
    try:
        hf = convert_tekken_tokenizer(
            str(folder / _TEKKEN), None if has_file else config.get("chat_template")
        )
    except ImportError:
        raise ValueError(
            f"its {_TEKKEN} is of the old kind that lists no special tokens: install mistral-common"
        ) from None
    except KeyError as error:
        raise ValueError(f"its {_TEKKEN} has no {error}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"its {_TEKKEN} is not valid JSON: {error}") from None
    hf.add_bos_token = True  # The conversion leaves it out, and Mistral's models need it.
    return hf


def _differs_from_file(path: Path, hf: Any) -> bool:
    """Whether a model-specific class of transformers treats text differently from
    tokenizer.json."""
    if not type(hf).__module__.startswith("transformers.models.") or not hf.is_fast:
        return False
    defined = tokenizers.Tokenizer.from_file(str(path))
    states_prefix_space = hf.init_kwargs.get("add_prefix_space") is not None
    ours, theirs = (
        _behaviour(backend, ignore_prefix_space=states_prefix_space)
        for backend in (hf.backend_tokenizer, defined)
    )
    return ours != theirs


def _behaviour(backend: Any, *, ignore_prefix_space: bool) -> tuple[object, ...]:
    """How a tokenizer splits and decodes `_PROBE`. Comparing the rules themselves would not work,
    since the same rules can be written in several ways."""
    words = _split(backend, _PROBE)
    if ignore_prefix_space:
        words[0] = words[0].removeprefix("▁")
    text = backend.decoder.decode(words) if backend.decoder else None
    return words, text, type(backend.model), getattr(backend.model, "ignore_merges", False)


def _split(backend: Any, text: str) -> list[str]:
    if backend.normalizer is not None:
        text = backend.normalizer.normalize_str(text)
    if backend.pre_tokenizer is None:
        return [text]
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]


def _misreads_byte_level_vocabulary(hf: Any) -> bool:
    """Whether a byte-level vocabulary is paired with SentencePiece's rules. A byte-level vocabulary
    writes a space as Ġ. A SentencePiece one may contain Ġ too, but it also has ▁."""
    if (backend := getattr(hf, "backend_tokenizer", None)) is None:
        return False
    id_of = backend.model.token_to_id
    if id_of("Ġ") is None or id_of("Ċ") is None or id_of("▁") is not None:
        return False
    return "▁" in "".join(_split(backend, "a b"))


def _restore_tekken_pattern(hf: Any) -> bool:
    """Older conversions of Mistral's Tekken tokenizer have GPT-4's split pattern by mistake.
    Replace it in `hf`, and return whether that was needed."""
    backend = getattr(hf, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
        return False
    # Tekken keeps 1,000 ids for control tokens, and then has the bytes from 0x00 to 0xFF.
    if (backend.model.token_to_id("Ā"), backend.model.token_to_id("ÿ")) != (1000, 1255):
        return False
    first_step = json.loads(backend.pre_tokenizer.__getstate__())["pretokenizers"][0]
    if not first_step.get("pattern", {}).get("Regex", "").startswith(_GPT4_PATTERN_START):
        return False
    backend.pre_tokenizer[0] = pre_tokenizers.Split(tokenizers.Regex(_TEKKEN_PATTERN), "isolated")
    return True


def find_beside(hf: Any, name: str) -> Path | None:
    """A file of the model that `hf` was loaded from, if it is in its folder or the hub's cache."""
    from transformers.utils import cached_file

    if hf.name_or_path:
        with suppress(OSError, ValueError):
            found = cached_file(hf.name_or_path, name, local_files_only=True)
            return Path(found) if found else None
    return None


def _lacks_vocabulary(hf: Any) -> bool:
    """Without vocabulary files, transformers builds a tokenizer that has only special tokens."""
    return len(hf) <= len(hf.added_tokens_decoder) + 1


def _silence_transformers() -> None:
    """Stop transformers from warning that PyTorch is missing. jaxmind does not need it."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
