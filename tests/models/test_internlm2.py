"""InternLM2, against Llama weights repacked into its layout, and against SentencePiece itself."""

import io
import json

import numpy as np
import pytest
import sentencepiece
from safetensors.numpy import load_file, save_file

from jaxmind import LLM, GenerationConfig, SamplingParams, pipeline
from jaxmind.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMALL, VOCAB, random_prompts
from tests.support.turbomind import small

pytestmark = pytest.mark.cpu_defaults

NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = ["the quick brown fox jumps over the lazy dog", "a user asks and the assistant answers"]
TEXTS = ["the  quick\nfox", " lazy 🦜 dog ", "<0x41>", "ﬁve [SPARE_3]"]
TRAP = "raise SystemExit('code from the repository ran')"


def repack(checkpoint, folder, bias):
    remote = {"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"}
    checkpoint.copy(
        folder, model_type="internlm2", bias=bias, auto_map=remote, drop=["attention_bias"]
    )
    weights, packed = load_file(folder / "model.safetensors"), {}
    for name, weight in weights.items():
        if "q_proj" in name:
            k, v = (weights[name.replace("q_proj", x)] for x in ("k_proj", "v_proj"))
            groups = zip(*(np.split(x, 2) for x in (weight, k, v)), strict=True)
            fused = np.concatenate([part for group in groups for part in group])
            packed[name.replace("self_attn.q_proj", "attention.wqkv")] = fused
        elif "k_proj" not in name and "v_proj" not in name:
            old = next((old for old in NAMES if old in name), "")
            packed[name.replace(old, NAMES.get(old, ""))] = weight
    save_file(packed, folder / "model.safetensors")
    (folder / "modeling.py").write_text(TRAP)
    return folder


def add_tokenizer(folder, **training):
    """As in the real ones, two added tokens take over the ids of spare pieces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=VOCAB - 1,
        hard_vocab_limit=False,
        byte_fallback=True,
        user_defined_symbols=["[SPARE_1]", "[SPARE_2]", "[SPARE_3]"],
        minloglevel=2,
        **training,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    added = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "<|im_start|>", 4: "<|im_end|>"}
    added[reference.get_piece_size()] = "<|extra|>"
    config = {
        "tokenizer_class": "InternLM2Tokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization.Slow", "tokenization.Fast"]},
        "add_bos_token": True,
        "add_eos_token": False,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
        "added_tokens_decoder": {i: {"content": t, "special": True} for i, t in added.items()},
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization.py").write_text(TRAP)
    return reference


VERBATIM = {
    "model_type": "bpe",
    "add_dummy_prefix": False,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


def test_sharded_with_biases(tiny, tmp_path):
    llama, prompts = tiny(attention_bias=True), random_prompts(20, 3)
    llm = LLM(repack(llama, tmp_path, bias=True), tensor_parallel_size=4, **SMALL)
    outputs = llm.generate(prompts, SamplingParams(0, 8))
    assert [output.token_ids for output in outputs] == [llama.greedy(p, 8) for p in prompts]


@pytest.mark.parametrize("training", [VERBATIM, {"model_type": "bpe"}, {"model_type": "unigram"}])
def test_the_tokenizer_is_sentencepieces(tmp_path, training):
    reference = add_tokenizer(tmp_path, **training)
    tokenizer = Tokenizer.load(tmp_path, trust_remote_code=True, native=True)
    for text, ids in zip(TEXTS, tokenizer.encode(TEXTS), strict=True):
        assert ids == [1, *reference.encode(text)]
        assert tokenizer.decode(ids) == reference.decode(ids)
    [ids] = tokenizer.encode(["<|im_start|>dog<|im_end|><|extra|>"], add_special_tokens=False)
    assert ids == [3, *reference.encode("dog"), 4, reference.get_piece_size()]
    assert tokenizer.decode(ids) == "dog"
    assert tokenizer.decode_with_special(ids[-2:]) == "<|im_end|><|extra|>"


def test_a_pipeline_chats_and_follows_grammars_without_the_repositorys_code(tiny, tmp_path):
    encode = add_tokenizer(repack(tiny(), tmp_path, bias=False), **VERBATIM).encode
    prompt = [1, 3, *encode("user\nthe fox"), 4, *encode("\n"), 3, *encode("assistant\n")]
    with pipeline(tmp_path, small()) as pipe:
        response = pipe("the fox", GenerationConfig(max_new_tokens=6, output_logits="all"))
        np.testing.assert_allclose(response.logits[: len(prompt)], tiny().logits(prompt), atol=2e-4)
        assert response.input_token_len == len(prompt)
        for text in ("the lazy 🦜\n", "[SPARE_1]▁"):
            choice = {"type": "choice", "choice": [text]}
            spelled = pipe("a", GenerationConfig(response_format=choice))
            assert (spelled.text, spelled.finish_reason) == (text, "stop")


def test_other_repositories_code_runs_only_when_trusted(tiny, tmp_path):
    add_tokenizer(tiny().copy(tmp_path), **VERBATIM)
    (tmp_path / "tokenization.py").write_text("raise RuntimeError('code from the repository ran')")
    with pytest.raises(ValueError, match="code from the repository ran"):
        Tokenizer.load(tmp_path, trust_remote_code=True)
    try:
        Tokenizer.load(tmp_path, trust_remote_code=False)
    except ValueError as error:
        assert "code from the repository ran" not in str(error)
