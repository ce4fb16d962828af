"""A user's logits processor, hidden states, and duplicate prompts, against transformers."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from tests.support.checkpoints import SMALL, VOCAB, random_prompts

PROMPT, OTHER = random_prompts(37, 5)
LAYERS = 0, -1, 1


def count_up(logits, state):
    """Favours the token that lies args[1] past the last one, more so as the output grows."""
    wanted = (state.tokens[state.length - 1] + state.args[1]) % VOCAB
    strength = state.args[0] * (1 + state.length - state.prompt_len)
    unknown_is_hidden = (state.tokens >= 0).sum() == state.length
    return logits + strength * unknown_is_hidden * (jnp.arange(VOCAB) == wanted)


@pytest.fixture(scope="module")
def llm(tiny):
    settings = SMALL | {"decode_burst": 3, "num_kvcache_blocks": 7}
    with LLM(tiny().folder, logits_processor=count_up, hidden_layers=LAYERS, **settings) as llm:
        yield llm


def hidden_states(checkpoint, tokens):
    import torch

    with torch.no_grad():
        states = checkpoint.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return {layer: states[layer][0].numpy() for layer in LAYERS}


def test_a_processor_sees_its_own_sequence_and_arguments(llm, tiny):
    requests = [(PROMPT, (0.7, 2)), (OTHER, (1.5, 7)), (PROMPT[:20], ())]
    params = [SamplingParams(0, 14, logprobs=0, processor_args=args) for _, args in requests]
    outputs = llm.generate([prompt for prompt, _ in requests], params)
    for (prompt, args), output in zip(requests, outputs, strict=True):
        tokens, (strength, step) = prompt + output.token_ids, args or (0, 0)
        raw = tiny().logprobs(tokens[:-1])[len(prompt) - 1 :]
        np.testing.assert_allclose(output.logprobs, raw[range(14), output.token_ids], atol=1e-4)
        wanted = (np.array(tokens[len(prompt) - 1 : -1]) + step) % VOCAB
        raw[range(14), wanted] += strength * np.arange(1, 15)
        assert output.token_ids == raw.argmax(axis=1).tolist()
        assert (output.token_ids == tiny().greedy(prompt, 14)) == (not args)


def test_a_processor_cannot_lift_a_ban(llm):
    banned = OTHER[-1] + 1
    params = SamplingParams(0, 2, min_tokens=2, stop_token_ids=[banned], processor_args=[1e4, 1])
    assert llm.generate([OTHER], params)[0].token_ids[0] != banned


def test_hidden_states_through_chunks_forks_and_preemption(llm, tiny):
    asked = {"hidden_states": True, "prompt_hidden_states": True, "prompt_logprobs": 0}
    before = llm.metrics().preemptions
    [output] = llm.generate([PROMPT], SamplingParams(1, 30, n=3, seed=0, **asked))
    assert llm.metrics().preemptions > before
    for sample in output.samples:
        for layer, rows in hidden_states(tiny(), PROMPT + sample.token_ids[:-1]).items():
            np.testing.assert_allclose(sample.hidden_states[layer], rows[36:], atol=2e-4)
            np.testing.assert_allclose(output.prompt_hidden_states[layer], rows[:37], atol=2e-4)
    exact = tiny().logprobs(PROMPT)[range(36), PROMPT[1:]]
    np.testing.assert_allclose(output.prompt_logprobs, exact, atol=1e-4)


def test_hidden_states_stream_with_their_tokens(llm, tiny):
    deltas = list(llm.stream([OTHER], SamplingParams(0, 4, hidden_states=True)))
    expected = hidden_states(tiny(), OTHER + tiny().greedy(OTHER, 3))[1][4:]
    np.testing.assert_allclose(np.vstack([d.hidden_states[1] for d in deltas]), expected, atol=2e-4)
    assert all(delta.prompt_hidden_states is None for delta in deltas)
    assert llm.generate([OTHER], SamplingParams(0, 1))[0].hidden_states is None


def test_duplicates_share_a_prefill_and_draw_as_further_samples(llm):
    [prompt], hits = random_prompts(21, seed=5), llm.metrics().prefix_hit_tokens
    outputs = llm.generate([prompt, OTHER, prompt, prompt], SamplingParams(1, 6, seed=3))
    assert llm.metrics().prefix_hit_tokens == hits + 2 * 20
    [group] = llm.generate([prompt], SamplingParams(1, 6, seed=3, n=3))
    drawn = [outputs[i].token_ids for i in (0, 2, 3)]
    assert drawn == [sample.token_ids for sample in group.samples]
    assert len(set(map(tuple, drawn))) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"logits_processor": [count_up]}, "use one JAX function"),
        ({"logits_processor": lambda logits: logits}, "cannot be traced: TypeError"),
        ({"logits_processor": lambda x, s: x if s.length else -x}, "cannot be traced"),
        ({"logits_processor": lambda x, s: x[1:]}, r"of shape \(331,\), not \(330,\)"),
        ({"hidden_layers": 1}, "use a list"),
        ({"hidden_layers": [3]}, "from -3 to 2"),
    ],
)
def test_bad_hooks(tiny, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny().folder, **SMALL, **settings)


def test_requests_need_the_hooks_that_they_use(tiny):
    plain = LLM(tiny().folder, **SMALL)
    for asked in ({"processor_args": [1]}, {"hidden_states": True}, {"prompt_hidden_states": True}):
        with pytest.raises(ValueError, match="needs an engine that was created with"):
            plain.generate([OTHER], SamplingParams(**asked))
    with pytest.raises(ValueError, match="the limit is 8"):
        SamplingParams(processor_args=np.zeros(9))
