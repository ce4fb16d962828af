"""`JaxmindRollout`: an engine with its own copy of the policy, which Tunix syncs after each step.

The engine has no tokenizer. Text goes through Tunix's, and the softmax covers all the logits, so
tokens and logprobs mean what they do to the trainer.
"""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tunix.generate.utils import left_pad_prompt_tokens, resolve_prompt_tokens
from tunix.rl.common import UNSET_ROUTED_EXPERT
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxmind.api.llm import LLM
from jaxmind.integrations.tunix.adapters import read_adapter, refuse_quantization
from jaxmind.integrations.tunix.families import read_config
from jaxmind.integrations.tunix.settings import check_fields, engine_settings, sampling_params
from jaxmind.integrations.tunix.streams import Streams
from jaxmind.layers.sharding import automatic_mesh, replicated
from jaxmind.outputs import Output
from jaxmind.sampling_params import SamplingParams
from jaxmind.seeds import check_seed

_ADAPTER = "policy"
_BASE_WEIGHTS = nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))
_ONE_ORDER = (
    "but an engine that spans processes needs its calls one at a time, in the same order in all: "
    "use a learner that does not roll out from several threads, such as tunix.rl.grpo's"
)


class JaxmindRollout(BaseRollout):
    """For `ClusterConfig.rollout_engine`. Threads may share one, and their prompts share batches.

    Further keywords, given with `functools.partial`, are those of `LLM`. `llm` is the engine.
    """

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh,
        rollout_config: RolloutConfig,
        **settings: Any,
    ) -> None:
        hf_config = read_config(rollout_actor)
        refuse_quantization(rollout_actor)
        settings = engine_settings(rollout_config, settings)
        self._has_experts = "num_experts" in hf_config
        if rollout_config.return_routed_experts and self._has_experts:
            settings["enable_return_routed_experts"] = True
        adapter = read_adapter(rollout_actor) if nnx.state(rollout_actor, nnx.LoRAParam) else None
        if adapter:
            rank = max(len(x) for name, x in adapter[0].items() if ".lora_A." in name)
            # With one place, new trajectories would wait for those that a sync has left open.
            places = 2 if rollout_config.partial_rollout else 1
            settings = {"enable_lora": True, "max_loras": places, "max_lora_rank": rank} | settings

        self._spans_processes = not mesh.empty and mesh.is_multi_process
        if rollout_config.partial_rollout and self._spans_processes:
            raise ValueError(f"partial_rollout syncs while other calls are open, {_ONE_ORDER}")

        weights = nnx.state(rollout_actor, _BASE_WEIGHTS)
        self.llm = LLM.from_params(
            hf_config, weights, None, None if mesh.empty else mesh, **settings
        )
        self._lora_request = self.llm.update_adapter(_ADAPTER, *adapter) if adapter else None
        self._actor, self._tokenizer, self._config = rollout_actor, tokenizer, rollout_config
        self._streams = Streams()
        self._lock = threading.RLock()  # For the three below, and for changes to the engine.
        self._open_calls, self._is_asleep, self._has_weights = 0, False, True

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
    ) -> RolloutOutput:
        """A completion's tokens include the one that stopped it, and its text does not."""
        check_fields(rollout_config, self._config)
        params = sampling_params(rollout_config, self.eos_id())
        rows = resolve_prompt_tokens(prompts, prompt_token_ids, self._tokenize)
        self._check_room(max(map(len, rows)), rollout_config.max_tokens_to_generate)
        wants_experts = rollout_config.return_routed_experts and self._has_experts
        if wants_experts and not self.llm.config.enable_return_routed_experts:
            raise ValueError("return_routed_experts must also be set in the config for training")
        seed = self.llm.config.seed or 0
        if rollout_config.seed is not None:
            seed = check_seed("RolloutConfig's seed", rollout_config.seed)
        with self._in_use():
            each = [self._with_stream(params, seed, row) for row in rows]
            outputs = self.llm.generate(rows, each, False, lora_request=self._lora_request)
        for output in outputs:
            if output.finish_reason not in ("stop", "length"):
                raise RuntimeError(f"a rollout failed: {output.error or output.finish_reason}")

        padded, lengths, _ = left_pad_prompt_tokens(
            rows, rollout_config.max_prompt_length, self.pad_id()
        )
        result = RolloutOutput(
            text=[self._text(output) for output in outputs],
            logits=None,
            tokens=[np.array(output.token_ids, np.int32) for output in outputs],
            left_padded_prompt_tokens=padded,
            logprobs=None,
            prompt_lengths=lengths,
        )
        if rollout_config.return_logprobs:
            result.logprobs = [np.array(output.logprobs, np.float32) for output in outputs]
        if params.logprobs:
            tops = [_top_logprobs(output, params.logprobs) for output in outputs]
            result.topk_token_ids, result.topk_logprobs = map(list, zip(*tops, strict=True))
        if wants_experts:
            result.routed_experts = [_routed_experts(output) for output in outputs]
        return result

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array
    ) -> jax.Array:
        """At temperature 1, as from Tunix's own rollout. Padding gets 0."""
        pad_id = self.pad_id()
        with self._in_use():
            prompts, completions = _on_host(prompt_tokens), _on_host(completion_tokens)
            scores = self.llm.score(
                [row[row != pad_id] for row in prompts],
                [row[row != pad_id] for row in completions],
                use_tqdm=False,
                lora_request=self._lora_request,
            )
        logprobs = np.zeros(completions.shape, np.float32)
        logprobs[completions != pad_id] = [x for score in scores for x in score.token_logprobs]
        return jnp.asarray(logprobs)

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """Takes the model's weights, its adapter, or both. The variables' types tell which."""
        if not params:  # With `offload_to_cpu`, Tunix sends back the state of `model()`.
            return
        weights, adapter, _ = nnx.split_state(params, _BASE_WEIGHTS, nnx.LoRAParam, ...)
        if not (weights or adapter):
            raise ValueError("params has no nnx.Param: give nnx.state(model), or a part of it")
        keeps_kv = self._config.partial_rollout
        with self._lock:
            self._refuse_overlap()
            if weights:
                self.llm.update_weights(weights, kv="keep" if keeps_kv else "recompute")
                self._has_weights = True
            if adapter:
                self.llm.update_adapter(_ADAPTER, *read_adapter(self._actor, adapter))
            self._streams.start_round()

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        """Free the KV pool, and the weights too if the next sync will bring them all back."""
        with self._lock:
            self._refuse_overlap()
            # The agentic learner may ask while other trajectories run, and then wait for them.
            if self._open_calls:
                return
            frees_weights = free_weights and self._lora_request is None
            self.llm.sleep(level=2 if frees_weights else 1)
            self._is_asleep = True
            self._has_weights &= not frees_weights

    def restore_after_training(self) -> None:
        with self._lock:
            if not self._has_weights:  # A call has come between a release and the next sync.
                self.llm.update_weights(nnx.state(self._actor, _BASE_WEIGHTS))
                self._has_weights = True
            if self._is_asleep:
                self.llm.wake()
                self._is_asleep = False

    def close(self) -> None:
        """A learner calls this when it has finished, and scripts go on to evaluate. So only the KV
        pool is freed, until the next call. `llm.close()` frees everything."""
        self.release_for_training(free_weights=False)

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Tunix would skip the sync if this shared the trainer's arrays."""

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            self._refuse_overlap()
            self.restore_after_training()
            self._open_calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._open_calls -= 1

    def _refuse_overlap(self) -> None:
        if self._open_calls and self._spans_processes:
            raise RuntimeError(f"calls overlap, as an agentic learner's do, {_ONE_ORDER}")

    def _tokenize(self, text: str) -> list[int]:
        """With one BOS, as Tunix's samplers do it."""
        bos_id = self._tokenizer.bos_id()
        ids = self._tokenizer.encode(text)
        return self._tokenizer.dedup_bos_ids([bos_id, *ids] if bos_id else ids)

    def _text(self, output: Output) -> str:
        ids = output.token_ids
        return self._tokenizer.decode(ids[:-1] if output.finish_reason == "stop" else ids)

    def _check_room(self, prompt_len: int, max_tokens: int) -> None:
        if prompt_len + max_tokens > self.llm.max_model_len:
            raise ValueError(
                f"a prompt of {prompt_len} tokens and max_tokens_to_generate={max_tokens} pass the "
                f"engine's {self.llm.max_model_len}: raise kv_cache_size in the config for training"
            )

    def _with_stream(self, params: SamplingParams, seed: int, prompt: np.ndarray) -> SamplingParams:
        own = copy.copy(params)
        own.seed, own.seed_stream = self._streams.take(seed, prompt)
        return own


def _on_host(array: Any) -> np.ndarray:
    """All of it, also if other processes hold a part."""
    is_global = isinstance(array, jax.Array) and not array.is_fully_addressable
    return np.asarray(replicated(array, automatic_mesh(array.sharding)) if is_global else array)


def _top_logprobs(output: Output, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Ids and logprobs, `[tokens, count]`. Where top-k or top-p left fewer, the rest are -inf."""
    shape = len(output.token_ids), count
    ids, logprobs = np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
    for position, top in enumerate(output.top_logprobs or ()):
        likeliest = sorted(top.items(), key=lambda pair: -pair[1])[:count]
        for rank, (token, logprob) in enumerate(likeliest):
            ids[position, rank], logprobs[position, rank] = token, logprob
    return ids, logprobs


def _routed_experts(output: Output) -> np.ndarray:
    """Tunix expects a row for the last token too, which the model has never read."""
    assert output.routed_experts is not None
    padding = ((0, 1), (0, 0), (0, 0))
    return np.pad(output.routed_experts, padding, constant_values=UNSET_ROUTED_EXPERT)
