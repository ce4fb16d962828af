"""The real Tunix, with its own models as the reference. CI gives it an environment of its own."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import partial
from importlib.util import find_spec

import jax
import numpy as np
import pytest
from flax import nnx

if not find_spec("tunix"):
    pytest.skip("needs the extra tunix", allow_module_level=True)

import optax
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl import common
from tunix.rl.agentic import agentic_grpo_learner as agentic
from tunix.rl.agentic.parser.chat_template_parser.parser import DefaultChatTemplateParser
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rl_cluster import ClusterConfig, RLCluster, RLTrainingConfig, Role
from tunix.rl.rollout.base_rollout import RolloutConfig

from jaxmind import LLM, token_logprobs
from jaxmind.integrations.tunix import JaxmindRollout, read_config
from tests.support import tokenizers
from tests.support.tunix import FAMILIES, VOCAB, grid, random_model, random_state, trainer_logprobs

pytestmark = pytest.mark.cpu_defaults

GROUP, TOKENS, STEPS = 4, 8, 2
CONFIG = RolloutConfig(
    max_tokens_to_generate=TOKENS,
    max_prompt_length=64,
    kv_cache_size=128,
    temperature=0.7,
    seed=3,
    return_logprobs=True,
)
ENGINE = {"max_num_batched_tokens": 32, "max_num_seqs": 8}
PROMPTS = ["One, two, three,", "Hi"]


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Tunix brings loggers and cloud clients."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("the tests use no network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not attempts


def rollout_of(model, mesh, config=CONFIG, **settings):
    tokenizer = TokenizerAdapter(tokenizers.byte_level())
    return JaxmindRollout(
        rollout_actor=model,
        tokenizer=tokenizer,
        mesh=mesh,
        rollout_config=config,
        **ENGINE | settings,
    )


@pytest.fixture
def policy():
    model = random_model("qwen3", grid(1, 1))
    return model, rollout_of(model, grid(1, 1))


def gap(model, output, temperature=CONFIG.temperature):
    """The largest difference between the rollout's logprobs and the trainer's."""
    expected = trainer_logprobs(model, output, temperature, TOKENS)
    return np.abs(np.concatenate(expected) - np.concatenate(output.logprobs)).max()


def completions(*outputs):
    return [tuple(row) for output in outputs for row in output.tokens]


class Checked(JaxmindRollout):
    """Keeps each output, with the weights that the trainer had then."""

    def __init__(self, *, rollout_actor, **keywords):
        super().__init__(rollout_actor=rollout_actor, **keywords)
        self.actor, self.calls = rollout_actor, []
        # JAX can raise IndexError if two threads are the first to fetch a sharded array.
        self.fetching = threading.Lock()

    def generate(self, *arguments, **keywords):
        output = super().generate(*arguments, **keywords)
        with self.fetching:
            self.calls.append((jax.device_get(nnx.state(self.actor)), output))
        return output


@pytest.mark.parametrize(
    ("learner", "lora", "rollout_mesh"),
    [
        ("plain", False, (2, 2)),
        ("offloading", True, (1, 2, 4)),
        ("agentic", False, (1, 2, 4)),
        ("agentic", True, (1, 2)),
    ],
    ids=[
        "plain, colocated",
        "plain, LoRA, offloaded",
        "agentic",
        "agentic, LoRA, colocated",
    ],
)
def test_grpo_trains_on_what_the_engine_draws(learner, lora, rollout_mesh):
    mesh = grid(2, 2)
    cluster = RLCluster(
        actor=random_model("qwen3", mesh, lora=lora),
        tokenizer=tokenizers.byte_level(),
        cluster_config=ClusterConfig(
            role_to_mesh={Role.ACTOR: mesh, Role.ROLLOUT: grid(*rollout_mesh)},
            rollout_engine=partial(Checked, **ENGINE),
            rollout_config=CONFIG,
            offload_to_cpu=learner == "offloading",
            training_config=RLTrainingConfig(
                actor_optimizer=optax.adam(1e-2), eval_every_n_steps=100, max_steps=STEPS
            ),
        ),
    )

    def reward(prompts, completions, **_):
        return [sum(map(ord, text)) % 101 / 100 for text in completions]

    if learner != "agentic":
        trainer = GRPOLearner(cluster, GRPOConfig(num_generations=GROUP, beta=0), reward_fns=reward)
    else:
        config = agentic.GRPOConfig(
            num_generations=GROUP, beta=0, max_response_length=TOKENS, reward_mode="reward_fn"
        )
        parser = DefaultChatTemplateParser(cluster.tokenizer)
        trainer = agentic.GRPOLearner(cluster, config, reward_fns=reward, chat_parser=parser)
    trainer.train([{"prompts": np.array(PROMPTS)} for _ in range(STEPS)])

    assert cluster.global_steps == STEPS
    rollout = cluster.rollout
    drawn = completions(*(output for _, output in rollout.calls))
    assert len(set(drawn)) == len(drawn) == STEPS * GROUP * len(PROMPTS)
    cluster.generate(PROMPTS)  # After the last sync, and after the learner has closed the cluster.
    graph = nnx.graphdef(rollout.actor)
    for state, output in rollout.calls:
        assert gap(nnx.merge(graph, state), output) < 1e-4
    first_state, last_output = rollout.calls[0][0], rollout.calls[-1][1]
    assert gap(nnx.merge(graph, first_state), last_output) > 1e-2
    assert rollout.llm.weight_version == (0 if lora else STEPS)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_follows_its_weights_and_its_adapter(family):
    mesh = grid(1, 1)
    model = random_model(family, mesh, lora=True)
    rollout = rollout_of(model, mesh)
    assert gap(model, rollout.generate(PROMPTS, CONFIG)) < 1e-4

    state = random_state(nnx.state(model, nnx.Param), mesh, seed=1)
    nnx.update(model, state)
    with jax.transfer_guard("disallow_explicit"):
        rollout.update_params(state)
    assert gap(model, rollout.generate(PROMPTS, CONFIG)) < 1e-4


def test_streams_depend_on_the_seed_and_the_step_but_not_on_the_calls(policy):
    model, rollout = policy
    groups = [prompt for prompt in PROMPTS for _ in range(GROUP)]
    together = completions(rollout.generate(groups, CONFIG))
    assert len(set(together)) == len(groups)

    again, as_key = rollout_of(model, grid(1, 1)), replace(CONFIG, seed=jax.random.key(3))
    assert completions(*(again.generate([prompt], as_key) for prompt in groups)) == together
    assert not set(together) & set(completions(rollout.generate(groups, CONFIG)))
    rollout.update_params(nnx.state(model))
    assert not set(together) & set(completions(rollout.generate(groups, CONFIG)))
    other_seed = rollout_of(model, grid(1, 1)).generate(groups, replace(CONFIG, seed=4))
    assert not set(together) & set(completions(other_seed))


def test_calls_from_threads_share_the_engine_and_outlast_a_release(policy, monkeypatch):
    model, rollout = policy
    expected = completions(rollout_of(model, grid(1, 1)).generate(["Hi"] * GROUP, CONFIG))
    # All the calls are open before the engine takes a step.
    all_open = threading.Barrier(GROUP, rollout.release_for_training, timeout=120)
    client, batches = rollout.llm._client, []
    submit, step = client.submit, client.step

    def submit_and_wait(*arguments, **keywords):
        submit(*arguments, **keywords)
        all_open.wait()

    monkeypatch.setattr(client, "submit", submit_and_wait)
    monkeypatch.setattr(client, "step", lambda: batches.append(step().num_sampled))
    with ThreadPoolExecutor(GROUP) as pool:
        outputs = list(pool.map(lambda _: rollout.generate(["Hi"], CONFIG), range(GROUP)))
    assert sorted(completions(*outputs)) == sorted(expected)
    assert max(batches) == GROUP


def test_a_release_frees_the_weights_and_the_next_call_finds_them(policy):
    model, rollout = policy
    before = sum(array.nbytes for array in jax.live_arrays())
    weights = sum(array.nbytes for array in jax.tree.leaves(nnx.state(model)))
    pool = sum(
        array.nbytes for array in jax.tree.leaves(rollout.llm._client.cores[0].runner.caches)
    )
    rollout.release_for_training()
    assert before - sum(array.nbytes for array in jax.live_arrays()) >= pool + weights
    assert gap(model, rollout.generate(PROMPTS, CONFIG)) < 1e-4


def test_prompts_and_stops_are_tunixs(policy):
    model, rollout = policy
    tokenizer, greedy = tokenizers.byte_level(), replace(CONFIG, temperature=0, top_p=None)
    ids = [tokenizer.encode(prompt) for prompt in PROMPTS]
    output = rollout.generate(PROMPTS, greedy)
    padded = [[rollout.pad_id()] * (CONFIG.max_prompt_length - len(row)) + row for row in ids]
    assert output.left_padded_prompt_tokens.tolist() == padded
    assert gap(model, output, temperature=1.0) < 1e-4

    whole = output.tokens[0].tolist()
    end = whole.index(whole[3])
    stopping = replace(greedy, eos_tokens=[whole[3]], return_logprobs=False)
    cut = rollout.generate(None, stopping, prompt_token_ids=ids[:1])
    assert cut.tokens[0].tolist() == whole[: end + 1]
    assert (cut.text, cut.logprobs) == ([tokenizer.decode(whole[:end])], None)
    with pytest.raises(ValueError, match="raise kv_cache_size"):
        rollout.generate(["x" * 125], CONFIG)


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 1e-6}])
def test_limits_narrow_the_distribution_that_is_reported(policy, limit):
    _, rollout = policy
    output = rollout.generate(PROMPTS, replace(CONFIG, **limit))
    greedy = rollout.generate(PROMPTS, replace(CONFIG, temperature=0))
    assert completions(output) == completions(greedy)
    np.testing.assert_allclose(np.concatenate(output.logprobs), 0, atol=1e-6)


def test_alternatives_and_scores_are_the_models(policy):
    model, rollout = policy
    output = rollout.generate(["Hi"], replace(CONFIG, num_logprobs=3))
    prompts, tokens = output.left_padded_prompt_tokens, output.tokens[0][None]
    scores = partial(
        common.compute_per_token_logps, *nnx.split(model), pad_id=rollout.pad_id(), eos_id=0
    )
    every_id = np.broadcast_to(np.arange(VOCAB), (*tokens.shape, VOCAB))
    _, [every] = scores(prompts, tokens, temperature=CONFIG.temperature, topk_token_ids=every_id)
    best, best_ids = jax.lax.top_k(every, 3)
    np.testing.assert_array_equal(output.topk_token_ids[0], best_ids)
    np.testing.assert_allclose(output.topk_logprobs[0], best, atol=1e-4)

    padded = np.pad(tokens, ((0, 0), (0, 2)), constant_values=rollout.pad_id())
    expected = np.pad(scores(prompts, tokens), ((0, 0), (0, 2)))
    np.testing.assert_allclose(rollout.get_per_token_logps(prompts, padded), expected, atol=1e-4)


def test_routed_experts_line_up_with_the_tokens():
    model = random_model("qwen3 with experts", grid(1, 1))
    config = replace(CONFIG, return_routed_experts=True)
    output = rollout_of(model, grid(1, 1), config).generate(["Hi"], config)
    tokens = np.concatenate([output.left_padded_prompt_tokens[0, -3:], output.tokens[0]])[None]
    length, layer = tokens.shape[1], model.layers[0]
    hidden, causal = model.embedder.encode(tokens), np.tri(length, dtype=bool)[None]
    hidden += layer.attn(layer.input_layernorm(hidden), np.arange(length)[None], None, causal)[1]
    _, [chosen] = jax.lax.top_k(layer.mlp.router(layer.post_attention_layernorm(hidden)), 2)

    [experts] = output.routed_experts
    assert experts.shape == (length, 1, 2)
    np.testing.assert_array_equal(np.sort(experts[:-1, 0]), np.sort(chosen[:-1]))
    assert (experts[-1] == common.UNSET_ROUTED_EXPERT).all()


def test_the_engine_takes_its_settings_from_the_config():
    model = random_model("qwen3", grid(1, 1), lora=True)
    config = replace(
        CONFIG, data_type=jax.numpy.bfloat16, data_parallel_size=2, partial_rollout=True
    )
    engine = rollout_of(model, grid(1, 2), config).llm.config
    assert (engine.dtype, engine.tensor_parallel_size, engine.data_parallel_size) == (
        "bfloat16",
        1,
        2,
    )
    assert (engine.max_model_len, engine.kvcache_memory_fraction) == (CONFIG.kv_cache_size, 0.5)
    assert engine.max_loras == 2
    with pytest.raises(ValueError, match="dtype='float32' clashes"):
        rollout_of(model, grid(1, 2), config, dtype="float32")


def test_every_other_field_is_refused_by_name(policy):
    _, rollout = policy
    used = {"max_tokens_to_generate", "max_prompt_length", "kv_cache_size", "eos_tokens", "seed"}
    used |= {"temperature", "top_p", "top_k", "return_logprobs", "num_logprobs"}
    for name in {field.name for field in fields(CONFIG)} - used - {"return_routed_experts"}:
        setattr(config := replace(CONFIG), name, "another value")
        with pytest.raises(ValueError, match=f"RolloutConfig's {name} "):
            rollout.generate(PROMPTS, config)


def test_a_sync_without_parameters_is_an_error(policy):
    model, rollout = policy
    with pytest.raises(ValueError, match=r"params has no nnx\.Param"):
        rollout.update_params(nnx.State(nnx.to_pure_dict(nnx.state(model))))


def test_models_that_the_engine_would_get_wrong_are_refused():
    mesh = grid(1, 1)
    with pytest.raises(ValueError, match="Linear is not supported: use Tunix's Llama3, "):
        rollout_of(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), mesh)
    with pytest.raises(ValueError, match="qwix's weight_qtype is not supported"):
        rollout_of(random_model("qwen3", mesh, lora=True, weight_qtype="int8"), mesh)
    adapted = random_model("qwen3", mesh, lora=True)
    with pytest.raises(ValueError, match=r"w_lora_a is part of a qwix adapter"):
        LLM.from_params(read_config(adapted), nnx.state(adapted))


@pytest.mark.parametrize("place", ["explicit axes", "pinned host", "numpy"])
def test_a_state_works_without_the_rollout(place):
    model = random_model("qwen3 with experts", grid(1, 1))
    config, state, tokens = read_config(model), nnx.state(model), np.array([[5, 9, 200, 31, 7]])
    [expected] = common.compute_per_token_logps(
        *nnx.split(model), tokens[:, :1], tokens[:, 1:], 0, 0
    )
    if place == "numpy":
        moved = jax.device_get(state)
        differentiable = jax.jit(partial(token_logprobs, config))(state, tokens[0])
        np.testing.assert_allclose(differentiable, expected, atol=1e-4)
    elif place == "explicit axes":
        moved = random_state(state, jax.make_mesh((2, 2), ("fsdp", "tp")), seed=0)
    else:
        host = jax.sharding.SingleDeviceSharding(jax.devices()[1], memory_kind="pinned_host")
        moved = jax.device_put(state, host)

    llm = LLM.from_params(
        config, random_state(state, grid(1, 1), seed=1), max_model_len=128, **ENGINE
    )
    llm.update_weights(iter(nnx.to_flat_state(moved)))
    [score] = llm.score(tokens[0, :1], tokens[0, 1:], use_tqdm=False)
    np.testing.assert_allclose(score.token_logprobs, expected, atol=1e-4)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj is alone"):
        llm.update_weights({"layers.0.mlp.up_proj": moved["layers"][0]["mlp"]["up_proj"]})
