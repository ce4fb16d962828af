"""`pipeline`: offline inference, as LMDeploy offers it."""

import logging
import os
import statistics
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from queue import SimpleQueue
from typing import Any, Self

from tqdm import tqdm

from jaxmind.api.turbomind.chat_template import ChatTemplateConfig
from jaxmind.api.turbomind.engine import Engine
from jaxmind.api.turbomind.engine_config import TurbomindEngineConfig
from jaxmind.api.turbomind.exchange import Ask, Exchange
from jaxmind.api.turbomind.generation_config import GenerationConfig
from jaxmind.api.turbomind.prompter import Prompter, is_textual
from jaxmind.api.turbomind.response import Response
from jaxmind.api.turbomind.session import Session
from jaxmind.engine.generation import News
from jaxmind.sampling_params import SamplingParams
from jaxmind.validation import brief, check_choice, check_instance, check_int, check_names

Configs = GenerationConfig | Sequence[GenerationConfig] | None

_LOG_LEVELS = ("CRITICAL", "ERROR", "WARNING", "INFO", "DEBUG", "NOTSET")
_TEMPLATE_KEYWORDS = ("chat_template_kwargs", "tools", "enable_thinking", "reasoning_effort")


class Pipeline:
    """A prompt is a string, a list of messages or token ids. Threads may share a pipeline.

    The keywords are those of `Engine`.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        backend_config: TurbomindEngineConfig | None = None,
        chat_template_config: ChatTemplateConfig | None = None,
        log_level: str = "WARNING",
        max_log_len: int | None = None,
        speculative_config: None = None,
        **settings: Any,
    ) -> None:
        if speculative_config is not None:
            raise ValueError("speculative_config is not supported: leave it out")
        if max_log_len is not None:
            check_int("max_log_len", max_log_len, 0)
        template = check_instance("chat_template_config", chat_template_config, ChatTemplateConfig)
        template = replace(template)
        _set_log_level(log_level)
        config = check_instance("backend_config", backend_config, TurbomindEngineConfig)
        self.engine = Engine(model_path, config, **settings).start()
        self.backend_config, self.tokenizer = self.engine.config, self.engine.tokenizer
        self._dispatcher, self._max_log_len = self.engine.dispatcher, max_log_len
        self._prompter = Prompter(self._dispatcher.intake, template)

    def infer(
        self,
        prompts: Any,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: None = None,
        use_tqdm: bool = False,
        **keywords: Any,
    ) -> Any:
        """A Response for one prompt, or a list of them, in order, for a list."""
        single, batch = _as_batch(prompts)
        asks = self._asks(batch, gen_config, None, do_preprocess, adapter_name, keywords)
        with closing(self._exchange(asks, streaming=False)) as finished:
            bar = tqdm(finished, "Generating", len(asks), unit="seq", disable=not use_tqdm)
            responses = sorted(bar, key=lambda response: response.index)
        return responses[0] if single else responses

    __call__ = batch_infer = infer

    def stream_infer(
        self,
        prompts: Any,
        sessions: Session | Sequence[Session] | None = None,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: None = None,
        stream_response: bool = True,
        **keywords: Any,
    ) -> Generator[Response, None, None]:
        """Yield responses as they grow, interleaved. Dropping the iterator cancels the rest.

        A session here lends only its `abort`; `chat` is what uses its history.
        """
        _, batch = _as_batch(prompts)
        asks = self._asks(batch, gen_config, sessions, do_preprocess, adapter_name, keywords)
        return self._exchange(asks, streaming=stream_response)

    def chat(
        self,
        prompt: Any,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        stream_response: bool = False,
        adapter_name: None = None,
        **keywords: Any,
    ) -> Any:
        """The session after one more turn, or, with `stream_response`, that turn's responses.

        A turn that fails, or whose stream is dropped, leaves the conversation as it was.
        """
        session = self.session() if session is None else session
        [ask] = self._asks([prompt], gen_config, session, True, adapter_name, keywords)
        responses = self._exchange([replace(ask, continues=True)], streaming=stream_response)
        if stream_response:
            return responses
        for _ in responses:
            pass
        return session

    def session(self) -> Session:
        return Session(self._dispatcher, self._prompter)

    def get_ppl(self, input_ids: Any) -> list[float]:
        """For each list of ids, the mean cross-entropy of its next tokens, not exponentiated."""
        intake, gateway = self._dispatcher.intake, self._dispatcher.gateway
        params, finished = SamplingParams(0, 1, prompt_logprobs=0), SimpleQueue[News]()
        generations = []
        for i, given in enumerate(_as_batch(input_ids)[1]):
            ids = intake.token_ids(given, f"input_ids[{i}]")
            if not 1 < len(ids) <= intake.limit.tokens:
                raise ValueError(
                    f"input_ids[{i}] has {len(ids)} tokens: "
                    f"use 2 to {intake.limit.tokens} ({intake.limit.reason})"
                )
            generations += intake.generations(ids, params, i)
            generations[-1].listener = finished.put
        try:
            gateway.submit([generation] for generation in generations)
            for _ in generations:
                generation, completion = finished.get()
                if completion.error:
                    raise RuntimeError(f"input_ids[{generation.index}]: {completion.error}")
        finally:
            gateway.cancel(generations)
        return [
            -statistics.fmean(g.prompt_logprobs.chosen) for g in generations if g.prompt_logprobs
        ]

    def get_reward_score(self, input_ids: Any) -> list[float]:
        raise ValueError("get_reward_score needs a reward model, and those are not supported")

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _asks(
        self,
        prompts: list[Any],
        gen_config: Configs,
        sessions: Session | Sequence[Session] | None,
        preprocess: bool,
        adapter_name: object,
        keywords: dict[str, Any],
    ) -> list[Ask]:
        if adapter_name is not None:
            raise ValueError("adapter_name is not supported: merge the adapter into the weights")
        check_names(keywords, _TEMPLATE_KEYWORDS, "keyword")
        nested = keywords.pop("chat_template_kwargs", None) or {}
        variables = {name: value for name, value in keywords.items() if value is not None} | nested
        if isinstance(gen_config, list | tuple):
            configs = [self._own_copy(config) for config in gen_config]
        else:
            configs = [self._own_copy(gen_config)] * len(prompts)
        owners: Any = [None] * len(prompts) if sessions is None else sessions
        owners = owners if isinstance(owners, list | tuple) else [owners]
        for name, each in (("gen_config", configs), ("sessions", owners)):
            if len(each) != len(prompts):
                raise ValueError(f"{name} has {len(each)} items for {len(prompts)} prompts")
        for owner in owners if sessions is not None else ():
            if not isinstance(owner, Session) or owner.dispatcher is not self._dispatcher:
                raise ValueError(f"{brief(owner)} is not this pipeline's session: use session()")
        if sessions is not None and len(set(owners)) < len(owners):
            raise ValueError("sessions has one session twice: give each prompt its own")
        return [
            Ask(prompt, config, owner, preprocess, variables)
            for prompt, config, owner in zip(prompts, configs, owners, strict=True)
        ]

    def _own_copy(self, given: Any) -> GenerationConfig:
        """Checked afresh, and with the template's stops unless it has its own."""
        config = replace(check_instance("gen_config", given, GenerationConfig))
        if not config.stop_words and not config.stop_token_ids:
            config.stop_words = self._prompter.stop_words
        return config

    def _exchange(self, asks: list[Ask], *, streaming: bool) -> Generator[Response, None, None]:
        return Exchange(self._dispatcher, self._prompter, streaming, self._max_log_len).start(asks)


pipeline = Pipeline


def _as_batch(prompts: Any) -> tuple[bool, list[Any]]:
    """Whether `prompts` is a single prompt, and the list of them either way."""
    if is_textual(prompts):
        return True, [prompts]
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise ValueError(f"{brief(prompts)} is not a prompt: use a string, messages or token ids")
    batch = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    single = bool(batch) and isinstance(batch[0], Integral)
    return single, [batch] if single else batch


def _set_log_level(level: object) -> None:
    name = level.upper() if isinstance(level, str) else level
    check_choice("log_level", name, _LOG_LEVELS)
    logger = logging.getLogger("jaxmind")
    logger.setLevel(str(name))
    # Python's last resort shows nothing below a warning.
    if logger.getEffectiveLevel() < logging.WARNING and not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
