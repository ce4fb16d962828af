"""Small tokenizers of the two kinds that models use."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[{{ speaker | default('assistant') }}]\n\n{% endif %}"
)


def byte_level():
    """260 tokens, fewer than the tiny models have logits."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "EN", "D!"]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("E", "N"), ("D", "!")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return _wrap(backend)


def sentencepiece_like():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁abif.") + ["▁i", "▁if"]
    merges = [("▁", "i"), ("▁i", "f")]
    backend = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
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


def _wrap(backend):
    from transformers import PreTrainedTokenizerFast

    backend.add_special_tokens(["<s>", "</s>"])
    bos = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
