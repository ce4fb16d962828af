import re

import numpy as np
import pytest

from jaxmind import Engine, SessionParam, TurbomindEngineConfig
from tests.support import tokenizers
from tests.support.checkpoints import GPU_SHAPE, random_prompts
from tests.support.compiles import compilations
from tests.support.turbomind import PATIENCE, later, run, send

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def checkpoint(tiny):
    return tiny("qwen3", **GPU_SHAPE)


@pytest.fixture(scope="module")
def engine(checkpoint, tmp_path_factory):
    folder = checkpoint.copy(tmp_path_factory.mktemp("talker"))
    tokenizers.byte_level().save_pretrained(folder)
    sizes = {"max_batch_size": 1, "max_prefill_token_num": 15, "cache_max_entry_count": 64}
    with Engine(folder, TurbomindEngineConfig(**sizes)) as engine:
        yield engine


def test_grammars_and_session_turns_compile_nothing(engine):
    pattern = "[a-f]{4}-[0-9]{30}"
    guided = {"response_format": {"type": "regex_schema", "regex_schema": pattern}}
    with compilations() as seen:
        history = run(engine, [1, 2, 3], 20, SessionParam("a"), ignore_eos=True).tokens
        _, output = send(engine, [4], 50, later("a", end=True), do_sample=True, **guided)
        reply = output.tensors["output_ids"][len(history) + 1 : output.wait(PATIENCE).seq_len]
    assert re.fullmatch(pattern, engine.tokenizer.decode(reply))
    assert output.metrics.cached_tokens == len(history) - 1
    assert not seen


def test_a_patched_and_rewound_session_in_bfloat16(engine, checkpoint):
    first, second = random_prompts(150, 20)
    rows = np.random.default_rng(0).normal(0, 0.05, (70, 256)).astype(np.float32)
    patch = {"input_embeddings": rows, "input_embedding_ranges": [[50, 120]]}
    run(engine, first, 9, SessionParam("b"), tensors=patch, ignore_eos=True)
    output = run(engine, second, 9, later("b", 100), output_logits="all", ignore_eos=True)
    assert output.metrics.cached_tokens == 100
    ours = output.tensors["logits"].astype(np.float32)
    assert (
        abs(ours - checkpoint.patched_logits(output.tokens[:-1], {50: rows[:50]})[100:]).max()
        < 0.15
    )
    assert abs(ours - checkpoint.logits(output.tokens[:-1])[100:]).max() > 0.5
