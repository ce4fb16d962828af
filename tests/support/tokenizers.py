"""Small tokenizers of the kinds that models use."""

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[{{ speaker | default('assistant') }}]\n\n{% endif %}"
)
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_PIECES = [*"▁abif.", "▁i", "▁if"]
_MERGES = [("▁", "i"), ("▁i", "f")]


def byte_level():
    """260 tokens, fewer than the tiny models have logits."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "EN", "D!"]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("E", "N"), ("D", "!")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return _wrap(backend)


def sentencepiece_like():
    vocab = {piece: i for i, piece in enumerate([*_BYTES, *_PIECES])}
    backend = Tokenizer(models.BPE(vocab, _MERGES, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    backend.decoder = decoders.Sequence(steps)
    return _wrap(backend)


def gemma_like():
    """No space is put before a text, and whitespace and tags are added tokens that show."""
    from transformers import GemmaTokenizer

    added = ["\n", "\n\n", "▁▁", "<table>"]
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *added, *_BYTES, *_PIECES]
    tokenizer = GemmaTokenizer({p: i for i, p in enumerate(pieces)}, _MERGES, add_bos_token=True)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    return tokenizer


def phi_like():
    """Added tokens swallow the whitespace after them, and </think> is not special."""
    tokenizer = sentencepiece_like()
    for text, special in (("<|end|>", True), ("</think>", False)):
        tokenizer.add_tokens([AddedToken(text, rstrip=True, normalized=False, special=special)])
    return tokenizer


def _wrap(backend):
    from transformers import PreTrainedTokenizerFast

    backend.add_special_tokens(["<s>", "</s>"])
    bos = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
