"""From a model's origin to replicas that are ready to run. Cheap checks come before costly work."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.config import EngineConfig
from jaxmind.engine.adapters import Adapters
from jaxmind.engine.client import EngineClient
from jaxmind.engine.cluster.client import ClusterClient
from jaxmind.engine.cluster.group import ProcessGroup
from jaxmind.engine.cluster.joint_start import agree_on_settings, least_pools
from jaxmind.engine.core import EngineCore
from jaxmind.engine.input_processor import InputProcessor
from jaxmind.engine.weight_source import WeightSource
from jaxmind.models.decoder import Decoder
from jaxmind.models.families import read_spec
from jaxmind.models.mtp import with_mtp_head
from jaxmind.models.routed_experts import require_experts
from jaxmind.runtime.adapter_store import AdapterStore, declare_places
from jaxmind.runtime.devices import choose_placements, own_jax_settings, spans_processes
from jaxmind.runtime.lowering_pool import LoweringPool, count_workers
from jaxmind.runtime.memory import (
    PoolSizes,
    check_weights_fit,
    explain_exhaustion,
    foresee_workspace,
    size_pools,
)
from jaxmind.runtime.runner import Runner
from jaxmind.sampling_defaults import read_suppressed_tokens
from jaxmind.text.harmony.markup import Harmony
from jaxmind.validation import check_int

logger = logging.getLogger(__name__)


def start_engine(
    weights: WeightSource,
    hf_config: dict[str, Any],
    config: EngineConfig,
    group: ProcessGroup | None = None,
) -> tuple[InputProcessor, EngineClient]:
    """An engine that spans processes needs their `group`."""
    spec = replace(read_spec(hf_config), logn=config.use_logn_attn)
    if config.enable_return_routed_experts:
        require_experts(spec, "enable_return_routed_experts")
    if config.speculative_config and config.speculative_config.method == "mtp":
        spec = with_mtp_head(spec, hf_config)
    if group:
        config = agree_on_settings(group, weights.name, spec, config)
    elif spans_processes(config):
        raise ValueError("pipeline and Engine run within one process: use LLM for several")
    everywhere = choose_placements(config, hf_config, spec)
    replicas = [i for i, placement in enumerate(everywhere) if placement.mesh.local_devices]
    placements = [everywhere[i] for i in replicas]
    if group:  # Each host settles "auto" by its own devices and packages.
        chosen = {"kernel_backend": placements[0].backend, "dtype": str(placements[0].dtype)}
        group.agree("LLM()", chosen)
    declared = declared_decoder(spec, placements[0])
    adapters = Adapters(declared, config)
    if room := adapters.room:
        declare_places(declared, room)
    check_weights_fit(declared, len(placements))
    for layer in config.hidden_layers:
        check_int("hidden_layers", layer, -len(spec.layers) - 1, len(spec.layers))
    if config.quant_policy == 4:
        logger.warning("quant_policy=4 costs some models most of their accuracy: compare with 8")
    generation_config = weights.generation_config()
    eos_ids = {*_eos_ids(hf_config), *_eos_ids(generation_config)}
    suppressed = read_suppressed_tokens(
        generation_config if config.generation_config == "auto" else {}
    )

    knob = config.pool_sized_by
    remedy = config.with_aliases(f"free some, raise tensor_parallel_size, or adjust {knob}")
    # Without a warm-up, workers would be up too late to help.
    workers = LoweringPool(0 if config.enforce_eager else min(map(count_workers, placements)))
    # Importing transformers takes as long as loading a small model does, and so does measuring.
    with (
        explain_exhaustion("the model with its KV pool", remedy),
        closing(workers),
        ThreadPoolExecutor(2) as background,
    ):
        loading = background.submit(weights.tokenizer, spec)
        measuring = background.submit(foresee_workspace, declared, config, workers)
        models = weights.models(spec, placements, group)
        # These come first, since the pools get what is left.
        stores = [room and AdapterStore(model, room) for model in models]
        pools = [size_pools(model, config, measuring.result()) for model in models]
        if group:
            pools = least_pools(group, pools)
        runners = [
            _make_runner(model, config, sizes, workers, store)
            for model, sizes, store in zip(models, pools, stores, strict=True)
        ]
        if group:  # One may compile for longer than another's collectives would wait for it.
            group.exchange("LLM()")
        for runner in runners:
            with own_jax_settings(runner.placement):
                runner.start()
        tokenizer = loading.result()
    if tokenizer and tokenizer.eos_id is not None:
        eos_ids.add(tokenizer.eos_id)
    if harmony := tokenizer and Harmony.of(tokenizer):
        eos_ids |= harmony.stop_ids
    # Some configs give -1, or an id past the vocabulary, to say that there is none.
    eos_ids = {token for token in eos_ids if 0 <= token < spec.vocab}
    limit = min(runner.length_limit for runner in runners)
    inputs = InputProcessor(
        spec,
        placements[0].dtype,
        tokenizer,
        frozenset(eos_ids),
        limit,
        config,
        adapters,
        suppressed,
    )
    cores = [EngineCore(runner, config) for runner in runners]
    if not group:
        return inputs, EngineClient(cores)
    members = [placement.processes for placement in everywhere]
    return inputs, ClusterClient(dict(zip(replicas, cores, strict=True)), members, group, inputs)


def _make_runner(
    model: Decoder,
    config: EngineConfig,
    pools: PoolSizes,
    workers: LoweringPool,
    adapters: AdapterStore | None,
) -> Runner:
    for reason, count in model.layers_without_kernels().items():
        logger.warning("Using slow XLA code in %d of the layers: %s", count, reason)
    with own_jax_settings(model.placement):
        return Runner(model, config, pools, workers, adapters)


def _eos_ids(config: dict[str, Any]) -> Iterator[int]:
    ids = config.get("eos_token_id")
    for token in ids if isinstance(ids, list) else [ids]:
        if token is not None:
            yield check_int("eos_token_id", token)
