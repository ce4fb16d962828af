"""`Engine`: TurboMind's request-level interface, over replicas that run in the background."""

import os
from dataclasses import asdict, replace
from typing import Any, Self

import jax

from jaxmind.checkpoint.finding import find_model_or_base
from jaxmind.engine.callbacks import Callbacks
from jaxmind.engine.client import total
from jaxmind.engine.startup import start_engine
from jaxmind.engine.weight_source import FileWeights
from jaxmind.lmdeploy.dispatcher import Dispatcher
from jaxmind.lmdeploy.engine_config import OWN_SETTINGS, TurbomindEngineConfig
from jaxmind.lmdeploy.pytorch_config import PytorchEngineConfig
from jaxmind.lmdeploy.request import ModelRequest
from jaxmind.models.families import default_context
from jaxmind.outputs import ScheduleMetrics
from jaxmind.runtime.devices import MAX_FRACTION, start_backend
from jaxmind.validation import check_instance


class Engine:
    """Loads the model at once, and serves requests from `start` on. Any thread may use it.

    The keywords are `trust_remote_code`, `load_format`, `kernel_backend`, `enforce_eager`,
    `decode_burst`, `speculative_config` and those for adapters, as in `LLM`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        config: TurbomindEngineConfig | PytorchEngineConfig | None = None,
        **settings: Any,
    ) -> None:
        TurbomindEngineConfig.check_beside(settings, OWN_SETTINGS, Engine)
        logprobs_mode = "sampled"
        if isinstance(config, PytorchEngineConfig):
            config = replace(config)  # Checks what has been assigned since it was made.
            settings = {"enforce_eager": config.eager_mode, **settings}
            if config.adapters:
                if settings.get("lora_modules"):
                    raise ValueError("adapters and lora_modules clash: give one")
                settings["lora_modules"] = config.adapters
            config, logprobs_mode = config.for_turbomind(), "raw"
        asked = replace(check_instance("config", config, TurbomindEngineConfig))
        # TurboMind takes only the memory that it needs, so JAX must not reserve more.
        start_backend(MAX_FRACTION, preallocate=False)
        shared = asked.engine_config(jax.local_devices()[0].device_kind, settings)
        source, hf_config, shared = find_model_or_base(model, shared)
        shared = replace(shared, max_model_len=shared.max_model_len or default_context(hf_config))
        inputs, client = start_engine(FileWeights(source, shared), hf_config, shared)
        # As they are in force, with the defaults filled in.
        self.config = replace(
            asked, session_len=inputs.length_limit.tokens, max_batch_size=shared.slots
        )
        self.dispatcher = Dispatcher(inputs, client, logprobs_mode)
        self._slots, self._callbacks = shared.slots, Callbacks()

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the model has none."""
        return self.dispatcher.inputs.tokenizer and self.dispatcher.inputs.tokenizer.hf

    def start(self) -> Self:
        self.dispatcher.start()
        return self

    def close(self) -> None:
        """Cancel every open request, and free the weights and the KV pool."""
        self.dispatcher.client.close()
        self._callbacks.close()

    def create_request(self) -> ModelRequest:
        self.dispatcher.client.check_open()
        return ModelRequest(self.dispatcher, self._callbacks, self.config.enable_metrics)

    def get_schedule_metrics(self) -> ScheduleMetrics:
        """Summed over the replicas."""
        replicas = self.dispatcher.client.metrics()
        queued = sum(max(0, replica.total_seqs - self._slots) for replica in replicas)
        summed = total(replicas)
        seqs = summed.total_seqs - queued + self.dispatcher.sessions.idle
        summed = replace(summed, total_seqs=seqs, waiting_seqs=seqs - summed.active_seqs)
        return ScheduleMetrics(**asdict(summed), queued_requests=queued)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()
