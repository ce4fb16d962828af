"""Speculation with an MTP head. A wrongly wired head changes no token, so these tests look at its
logits, and at how many drafts a trained head has accepted."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.engine.collector import Collector
from jaxmind.layers.formats import own_config, read_format
from jaxmind.models.mtp import with_mtp_head
from jaxmind.runtime.speculation.drafter import DraftRows
from jaxmind.runtime.speculation.mtp import MTPDrafter
from jaxmind.runtime.step_inputs import locate
from tests.support.checkpoints import QWEN3_5, QWEN3_5_MOE, SMALL, shipped_spec
from tests.support.mtp import MTP, add_head, pattern_prompts, random_head, save_trained
from tests.support.speculation import assert_equal_outputs, drafts_of

DRAFTS, PAGE = MTP["num_speculative_tokens"], 16
# Steps of three or four rows are plain.
SETTINGS = SMALL | {"decode_burst": 3, "speculative_config": MTP | {"disable_by_batch_size": 2}}
PROMPTS = pattern_prompts(6, 21)
GREEDY = SamplingParams(0, 40)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_trained(tmp_path_factory.mktemp("mtp"))


@pytest.fixture(scope="module")
def drafting(trained):
    with LLM(trained.folder, **SETTINGS) as llm:
        yield llm


def acceptance(llm, trained):
    """The share of greedy drafts that are accepted. Whatever it is, the tokens are right."""
    with drafts_of(llm) as drafts:
        outputs = llm.generate(PROMPTS, GREEDY)
    assert [output.token_ids for output in outputs] == [trained.greedy(x, 40) for x in PROMPTS]
    return drafts.accepted / drafts.proposed


class Probe:
    """Asks for the drafts that would follow each slot's sequence, and changes nothing."""

    def __init__(self):
        self._logits, self._propose = {}, jax.jit(self._greedy_drafts)

    def __call__(self, llm):
        """Yields each sequence's known tokens on the device, with the logits of its drafts."""
        core = llm._client.cores[0]
        runner = core.runner
        counts = np.array(self._propose(runner.model, runner.caches, runner.state))
        jax.effects_barrier()
        history, lengths = map(np.array, (runner.state.history, runner.state.num_computed))
        for slot in core.scheduler.running.oldest_first:
            if count := counts[slot]:
                logits = [self._logits[i][slot] for i in range(count)]
                yield history[slot, : lengths[slot] + 1].tolist(), logits

    def _greedy_drafts(self, model, caches, state):
        slot = jnp.arange(len(state.history))
        position, rope_scale, tables = locate(model, state, slot)

        def draw(hidden, at):
            logits = model.logits(hidden)
            jax.debug.callback(self._keep, (at - position).min() - 1, logits)
            return logits.argmax(axis=1)

        most = jnp.minimum(DRAFTS, PAGE - (position - 1) % PAGE)  # The next page may be missing.
        rows = DraftRows(slot, position, most, rope_scale, tables, PAGE, slot, draw)
        return MTPDrafter(DRAFTS).propose(model, caches, state, rows)[2]

    def _keep(self, index, logits):
        self._logits[int(index)] = np.array(logits)


def assert_drafts_follow(llm, checkpoint):
    """After every step: chunks, steps that mix prompts with decoding, plain bursts, a fork, and
    rounds that keep some of their drafts."""
    collector, probe, checked = Collector(llm._client), Probe(), 0
    requests = zip(pattern_prompts(3, 37, 20, seed=1), (30, 14, 12), (1, 2, 1), strict=True)
    for index, (prompt, count, n) in enumerate(requests):
        params = SamplingParams(1.0, count, n=n, seed=index)
        collector.submit([llm._process_one(prompt, params, None, index)], background=False)
    with drafts_of(llm) as drafts:
        while collector.unfinished:
            llm._client.step()
            for tokens, logits in probe(llm):
                expected = checkpoint.draft_logits(tokens, len(logits))
                np.testing.assert_allclose(logits, expected, atol=1e-3)
                checked += 1
            list(collector.ready())
    assert checked > 20
    return drafts


def test_a_trained_head_has_nearly_all_of_its_drafts_accepted(drafting, trained):
    assert acceptance(drafting, trained) > 0.9


def test_the_drafts_logits_are_those_of_transformers_on_any_schedule(drafting, trained):
    assert assert_drafts_follow(drafting, trained).accepted


@pytest.mark.parametrize("filters", [{}, {"top_k": 1}], ids=["temperature", "top_k"])
def test_drafts_are_drawn_as_the_models_samples_are(drafting, filters):
    """The likeliest token has half of the mass. So a greedy draft would be right half of the time,
    and one with noise of its own a quarter of the time."""
    params = SamplingParams(1.0, 50, seed=0, logprobs=1, **filters)
    prompts = pattern_prompts(6, 21, 9, 12, seed=2)
    with drafts_of(drafting) as drafts:
        outputs = [drafting.generate([prompt], params)[0] for prompt in prompts]
    assert drafts.accepted > 0.65 * drafts.proposed > 0
    with drafts_of(drafting) as together:
        assert_equal_outputs(drafting.generate(prompts, params), outputs)
    assert together.proposed < drafts.proposed / 4


def test_a_prefix_hit_costs_few_drafts(drafting, trained):
    [opening], endings = pattern_prompts(32, seed=3), pattern_prompts(1, 2, 5, seed=4)
    drafting.generate([opening], SamplingParams(0, 1))
    hits = drafting.metrics().prefix_hit_tokens
    with drafts_of(drafting) as drafts:
        for prompt in (opening + ending for ending in endings):
            assert drafting.generate([prompt], GREEDY)[0].token_ids == trained.greedy(prompt, 40)
    assert drafting.metrics().prefix_hit_tokens - hits >= 32
    assert drafts.accepted > 0.8 * drafts.proposed


def test_nan_in_the_heads_cache_and_memory_changes_nothing(drafting, trained):
    """First as what earlier sequences have left, and then under a running one."""
    runner = drafting._client.cores[0].runner
    array = runner.model.spec.cache_groups.mtp.array

    def poison():
        runner.caches[array] *= jnp.nan
        memory = runner.state.draft_memory
        memory = memory._replace(hidden=memory.hidden * jnp.nan)
        runner.state = runner.state._replace(draft_memory=memory)

    drafting.reset_prefix_cache()
    poison()
    assert acceptance(drafting, trained) > 0.9
    drafting.add_request(PROMPTS[0], GREEDY)
    drafting.step()
    poison()
    finished = []
    with drafts_of(drafting) as drafts:
        while not drafting.is_finished():
            finished += drafting.step()[0]
    assert [tokens for _, tokens in finished] == [trained.greedy(PROMPTS[0], 40)]
    assert drafts.accepted < drafts.proposed / 4
    drafting.reset_prefix_cache()


def test_the_head_is_updated_when_it_is_sent_and_otherwise_kept(drafting, trained, tmp_path):
    fingerprint = drafting.fingerprint()
    other = add_head(trained, tmp_path / "other", random_head(trained))
    drafting.update_weights(other.folder)
    assert acceptance(drafting, trained) < 0.1
    assert drafting.fingerprint() == fingerprint
    drafting.update_weights({f"model.{name}": x for name, x in trained.head.tensors().items()})
    assert acceptance(drafting, trained) > 0.9
    trained.model.save_pretrained(tmp_path / "headless")
    drafting.sleep(level=2)
    drafting.update_weights(tmp_path / "headless")
    drafting.wake()
    assert acceptance(drafting, trained) > 0.9
    with pytest.raises(ValueError, match=r"mtp\.fc2\.weight"):
        drafting.update_weights({"mtp.fc2.weight": np.ones(2, np.float32)})


def test_from_params_needs_the_head(trained):
    start = partial(LLM.from_params, trained.config, **SETTINGS)
    with pytest.raises(ValueError, match=r"lacks mtp\..*, of the MTP head"):
        start(trained.params())
    with start(trained.params() | trained.head.tensors()) as llm:
        assert acceptance(llm, trained) > 0.9


@pytest.mark.parametrize("method", ["mtp", "qwen3_5_mtp", "qwen3_next_mtp"])
def test_a_model_without_a_head_is_refused(tiny, method):
    with pytest.raises(ValueError, match="has no MTP head"):
        LLM(tiny(QWEN3_5[0], **QWEN3_5[1]).folder, speculative_config={"method": method}, **SMALL)


def test_the_back_off_knows_what_a_draft_costs():
    """Besides its embedding, the 9B has 7.94 billion weights. A draft reads 1.26 billion."""
    spec = with_mtp_head(shipped_spec("9b"), {"model_type": "qwen3_5_text"})
    assert MTPDrafter(2).cost(spec) == pytest.approx(2 * 1.26 / 7.94, rel=0.01)
    fp8 = replace(spec, weight_format=read_format(own_config("fp8", None)))
    assert MTPDrafter(2).cost(fp8) > 1.5 * MTPDrafter(2).cost(spec)


@pytest.mark.integration
@pytest.mark.cpu_defaults
def test_experts_draft_on_two_devices_without_bursts(tiny, tmp_path):
    checkpoint = add_head(tiny(QWEN3_5_MOE[0], **QWEN3_5_MOE[1]), tmp_path)
    settings = SETTINGS | {"decode_burst": None, "tensor_parallel_size": 2}
    with LLM(tmp_path, **settings) as llm:
        assert assert_drafts_follow(llm, checkpoint).proposed


@pytest.mark.integration
@pytest.mark.cpu_defaults
def test_a_quantized_head_drafts_from_a_quantized_cache(trained):
    with LLM(trained.folder, quantization="fp8", quant_policy=8, **SETTINGS) as llm:
        head = llm._client.cores[0].runner.model.mtp
        linears = head.fc, head.layer.mixer.qkv
        assert [linear.weight.format_name for linear in linears] == ["dense", "fp8"]
        with drafts_of(llm) as drafts:
            llm.generate(PROMPTS, GREEDY)
    assert drafts.accepted > 0.9 * drafts.proposed > 0
