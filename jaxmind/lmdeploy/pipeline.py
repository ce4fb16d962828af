"""`pipeline`: offline inference, as LMDeploy offers it."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

from tqdm import tqdm

from jaxmind.lmdeploy.chat_exchange import ChatExchange
from jaxmind.lmdeploy.chat_template import ChatTemplateConfig
from jaxmind.lmdeploy.engine import Engine
from jaxmind.lmdeploy.engine_config import OWN_SETTINGS, TurbomindEngineConfig
from jaxmind.lmdeploy.exchange import Call, Exchange
from jaxmind.lmdeploy.generation_config import GenerationConfig
from jaxmind.lmdeploy.perplexity import cross_entropies, without_encodings
from jaxmind.lmdeploy.prompter import Prompter, has_image, is_textual
from jaxmind.lmdeploy.pytorch_config import PytorchEngineConfig
from jaxmind.lmdeploy.response import Response
from jaxmind.lmdeploy.session import Session
from jaxmind.lora_request import check_adapter_name
from jaxmind.text.chat import effort_variables
from jaxmind.validation import (
    brief,
    check_choice,
    check_flag,
    check_instance,
    check_int,
)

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
        backend_config: TurbomindEngineConfig | PytorchEngineConfig | None = None,
        chat_template_config: ChatTemplateConfig | None = None,
        log_level: str = "WARNING",
        max_log_len: int | None = None,
        speculative_config: Mapping[str, Any] | None = None,
        allowed_media_domains: None = None,
        **settings: Any,
    ) -> None:
        TurbomindEngineConfig.check_beside(settings, OWN_SETTINGS, Pipeline)
        if speculative_config is not None:
            settings["speculative_config"] = speculative_config
        if allowed_media_domains is not None:
            raise ValueError("allowed_media_domains is for vision models: leave it out")
        if max_log_len is not None:
            check_int("max_log_len", max_log_len, 0)
        template = check_instance("chat_template_config", chat_template_config, ChatTemplateConfig)
        template = replace(template)
        _set_log_level(log_level)
        if not isinstance(backend_config, PytorchEngineConfig):
            check_instance("backend_config", backend_config, TurbomindEngineConfig)
        self.engine = Engine(model_path, backend_config, **settings).start()
        self.backend_config, self.tokenizer = self.engine.config, self.engine.tokenizer
        self._dispatcher, self._max_log_len = self.engine.dispatcher, max_log_len
        self._prompter = Prompter(
            self._dispatcher.inputs,
            template,
            parse_special_tokens=settings.get("parse_special_tokens", False),
        )

    def infer(
        self,
        prompts: Any,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: str | None = None,
        use_tqdm: bool = False,
        **keywords: Any,
    ) -> Any:
        """A Response for one prompt, or a list of them, in order, for a list."""
        single, batch = _as_batch(prompts)
        variables = _template_variables(self.infer, keywords)
        calls = self._calls(batch, gen_config, None, do_preprocess, variables, adapter_name)
        with closing(self._start(Exchange, calls, streaming=False)) as finished:
            bar = tqdm(finished, "Generating", len(calls), unit="seq", disable=not use_tqdm)
            responses = sorted(bar, key=lambda response: response.index)
        return responses[0] if single else responses

    __call__ = batch_infer = infer

    def stream_infer(
        self,
        prompts: Any,
        sessions: Session | Sequence[Session] | None = None,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: str | None = None,
        stream_response: bool = True,
        **keywords: Any,
    ) -> Generator[Response, None, None]:
        """Yield responses as they grow, interleaved. Dropping the iterator cancels the rest.

        A session here lends only its `abort`; `chat` is what uses its history.
        """
        _, batch = _as_batch(prompts)
        variables = _template_variables(self.stream_infer, keywords)
        calls = self._calls(batch, gen_config, sessions, do_preprocess, variables, adapter_name)
        return self._start(Exchange, calls, streaming=stream_response)

    def chat(
        self,
        prompt: Any,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        stream_response: bool = False,
        adapter_name: str | None = None,
        **keywords: Any,
    ) -> Any:
        """The session after one more turn, or, with `stream_response`, that turn's responses.

        A turn that fails, or whose stream is dropped, leaves the conversation as it was.
        """
        session = self.session() if session is None else session
        variables = _template_variables(self.chat, keywords)
        calls = self._calls([prompt], gen_config, [session], True, variables, adapter_name)
        responses = self._start(ChatExchange, calls, streaming=stream_response)
        if stream_response:
            return responses
        for _ in responses:
            pass
        return session

    def session(self) -> Session:
        return Session(self._dispatcher, self._prompter)

    def get_ppl(self, input_ids: Any) -> list[float]:
        """For each list of ids, the mean cross-entropy of its next tokens, not exponentiated.

        What a transformers tokenizer returns will do, with or without padding.
        """
        _, batch = _as_batch(without_encodings(input_ids))
        return cross_entropies(batch, self._dispatcher.inputs, self._dispatcher.client)

    def get_reward_score(self, input_ids: Any) -> list[float]:
        raise ValueError("get_reward_score needs a reward model, and those are not supported")

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _calls(
        self,
        prompts: list[Any],
        gen_config: Configs,
        sessions: Session | Sequence[Session] | None,
        preprocess: bool,
        variables: Mapping[str, Any],
        adapter_name: str | None,
    ) -> list[Call]:
        if adapter_name is not None:
            check_adapter_name("adapter_name", adapter_name)
        adapter = self._dispatcher.inputs.adapters.resolve(adapter_name)
        check_flag("do_preprocess", preprocess)
        if isinstance(gen_config, list | tuple):
            configs = [self._own_copy(config) for config in gen_config]
        else:
            configs = [self._own_copy(gen_config)] * len(prompts)
        owners = [None] * len(prompts) if sessions is None else self._own_sessions(sessions)
        for name, each in (("gen_config", configs), ("sessions", owners)):
            if len(each) != len(prompts):
                raise ValueError(f"{name} has {len(each)} items for {len(prompts)} prompts")
        return [
            Call(prompt, config, owner, preprocess, variables, adapter)
            for prompt, config, owner in zip(prompts, configs, owners, strict=True)
        ]

    def _own_copy(self, given: Any) -> GenerationConfig:
        """With the template's stops, unless it has its own."""
        config = check_instance("gen_config", given, GenerationConfig).snapshot()
        if not config.stop_words and not config.stop_token_ids:
            config.stop_words = self._prompter.stop_words
        return config

    def _own_sessions(self, given: object) -> list[Session]:
        sessions: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        for session in sessions:
            if isinstance(session, GenerationConfig):
                raise ValueError("the second argument is for sessions: pass gen_config by name")
            if not isinstance(session, Session) or session.dispatcher is not self._dispatcher:
                raise ValueError(f"{brief(session)} is not this pipeline's session: use session()")
        if len(set(sessions)) < len(sessions):
            raise ValueError("sessions has one session twice: give each prompt its own")
        return sessions

    def _start(
        self, kind: type[Exchange], calls: list[Call], *, streaming: bool
    ) -> Generator[Response, None, None]:
        check_flag("stream_response", streaming)
        return kind(self._dispatcher, self._prompter, streaming, self._max_log_len).start(calls)


pipeline = Pipeline


def _as_batch(prompts: Any) -> tuple[bool, list[Any]]:
    """Whether `prompts` is a single prompt, and the list of them either way."""
    if is_textual(prompts) or has_image(prompts):
        return True, [prompts]
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, Mapping | bytes | str) or not isinstance(prompts, Iterable):
        raise ValueError(f"{brief(prompts)} is not a prompt: use a string, messages or token ids")
    batch = list(prompts)
    single = bool(batch) and isinstance(batch[0], Integral)
    return single, [batch] if single else batch


def _template_variables(call: Callable[..., object], keywords: dict[str, Any]) -> dict[str, Any]:
    GenerationConfig.check_beside(keywords, _TEMPLATE_KEYWORDS, call)
    nested = keywords.pop("chat_template_kwargs", None) or {}
    if not isinstance(nested, Mapping):
        raise ValueError(f"chat_template_kwargs={brief(nested)} is invalid: use a dict")
    variables = {name: value for name, value in keywords.items() if value is not None}
    if effort := variables.get("reasoning_effort"):
        variables = effort_variables(effort) | variables
    return variables | dict(nested)


def _set_log_level(level: object) -> None:
    name = level.upper() if isinstance(level, str) else level
    check_choice("log_level", name, _LOG_LEVELS)
    logger = logging.getLogger("jaxmind")
    logger.setLevel(str(name))
    # Python's last resort shows nothing below a warning.
    if logger.getEffectiveLevel() < logging.WARNING and not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
