"""`LLM`: offline generation, as nano-vllm and vLLM offer it."""

import os
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import count, islice
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jax.sharding import Mesh
from tqdm import tqdm

from jaxmind.api import chats, scoring, submission
from jaxmind.api.controls import EngineControls
from jaxmind.api.listeners import Listening
from jaxmind.api.results import delta_of, outputs_of, raise_engine_error
from jaxmind.api.stats import log_stats
from jaxmind.api.stepping import Stepper
from jaxmind.checkpoint.finding import configured, find_model_or_base
from jaxmind.checkpoint.params import Params
from jaxmind.config import EngineConfig
from jaxmind.engine.adapters import AdapterChoice
from jaxmind.engine.callbacks import Callbacks
from jaxmind.engine.client import total
from jaxmind.engine.cluster.group import ProcessGroup, starting_together
from jaxmind.engine.collector import Collector, SampleGroups
from jaxmind.engine.fingerprint import digest, engine_fingerprint
from jaxmind.engine.input_processor import Prompt
from jaxmind.engine.request_state import RequestState
from jaxmind.engine.startup import start_engine
from jaxmind.engine.weight_source import ArrayWeights, FileWeights, WeightSource
from jaxmind.inputs import bare_prompt, read_tokenization, text_of
from jaxmind.models.hf_config import as_dict
from jaxmind.outputs import Delta, Metrics, Output, Score
from jaxmind.request import Request
from jaxmind.runtime.devices import on_mesh
from jaxmind.sampling_defaults import log_sampling_defaults, read_sampling_defaults
from jaxmind.sampling_params import SamplingParams
from jaxmind.text.chat import ChatTemplate, showing_tools
from jaxmind.text.escaping import MARKER
from jaxmind.text.messages import Conversation
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.tools import ToolChoice
from jaxmind.vllm_keywords import METHODS, refuse_keywords

T = TypeVar("T")
Sampling = SamplingParams | Sequence[SamplingParams] | None
AdapterChoices = AdapterChoice | Sequence[AdapterChoice]  # One for all prompts, or one each.
Progress = bool | Callable[..., Any]  # Whether to show a bar, or a stand-in for `tqdm`.


class LLM(EngineControls):
    """A model that is ready to generate. Threads may share one.

    `model` is a folder or a Hugging Face hub id, of a model or of an adapter for one. The keywords
    are EngineConfig's fields.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        config = EngineConfig.from_keywords(settings)
        with starting_together(config) as group:
            source, hf_config, config = find_model_or_base(model, config)
            self._start(FileWeights(source, config), hf_config, config, group)

    @classmethod
    def from_params(
        cls,
        hf_config: Any,
        params: Params,
        tokenizer: Any = None,
        mesh: Mesh | None = None,
        **settings: Any,
    ) -> Self:
        """An engine with its own copy of `params`, which have Hugging Face's names.

        `hf_config` is a dict or a transformers config. `params` is a flat or nested mapping, pairs,
        a checkpoint's folder, or a hub id. `tokenizer` is one of transformers', a folder or a hub
        id. `mesh` gives the devices to run on.
        """
        config = EngineConfig.from_keywords(settings if mesh is None else on_mesh(mesh, settings))
        llm = cls.__new__(cls)
        with starting_together(config) as group:
            weights = ArrayWeights(params, tokenizer, config)
            llm._start(weights, configured(as_dict(hf_config), config), config, group)
        return llm

    def _start(
        self,
        weights: WeightSource,
        hf_config: dict[str, Any],
        config: EngineConfig,
        group: ProcessGroup | None,
    ) -> None:
        self.config = config
        self._inputs, client = start_engine(weights, hf_config, config, group)
        super().__init__(client, self._inputs.adapters, config, group)
        declared = weights.generation_config() if config.generation_config == "auto" else {}
        log_sampling_defaults(declared)
        self._sampling_defaults = read_sampling_defaults(declared)
        self._client.start()
        self._callbacks = Callbacks()
        self._request_ids, self._output_ids = count(), count()
        self._stepper = Stepper(self._client)
        # Open requests keep the engine alive, and nobody could step these any more.
        weakref.finalize(self, self._stepper.cancel)

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the model has none."""
        return self._inputs.tokenizer and self._inputs.tokenizer.hf

    @property
    def codec(self) -> Tokenizer | None:
        """The tokenizer as the engine applies it, for code that must spell tokens the same way."""
        return self._inputs.tokenizer

    @cached_property
    def chat_template(self) -> ChatTemplate:
        """The model's chat template as the engine applies it."""
        tokenizer = self._inputs.require_tokenizer("chat")
        return ChatTemplate(tokenizer, parse_special_tokens=self.config.parse_special_tokens)

    @property
    def max_model_len(self) -> int:
        """The limit in force on prompt plus output, after any capping."""
        return self._inputs.length_limit.tokens

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        """The fields of SamplingParams that generation_config.json sets."""
        return MappingProxyType(self._sampling_defaults)

    @property
    def healthy(self) -> bool:
        """Whether every replica can still take requests."""
        return self._client.healthy

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Sampling = None,
        use_tqdm: Progress = True,
        *,
        lora_request: AdapterChoices = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[Output]:
        """One output for each prompt, in order. A prompt is text or ids, bare or in a dict."""
        refuse_keywords(unsupported, self.generate)
        specials, kept = read_tokenization(tokenization_kwargs, add_special_tokens=True)
        given = submission.as_prompts(prompts)
        pairs = self._paired([bare_prompt(prompt) for prompt in given], sampling_params, kept)
        texts = [text_of(prompt) for prompt in given]
        return self._generate(pairs, texts, use_tqdm, lora_request, specials)

    def _generate(
        self,
        pairs: list[tuple[Prompt, SamplingParams]],
        texts: Sequence[str | None],
        use_tqdm: Progress,
        lora_request: AdapterChoices,
        add_special_tokens: bool = True,
    ) -> list[Output]:
        self._client.agree("generate() or chat()", prompts=len(pairs))
        started, spell = time.perf_counter(), self.codec.spell if self.codec else None
        request_ids = list(islice(self._output_ids, len(pairs)))
        batches = self._batches(pairs, lora_request, add_special_tokens=add_special_tokens)
        progress = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
        expected = sum(params.n for _, params in pairs)
        with (
            closing(Collector(self._client).run(batches)) as finished,
            progress(finished, desc="Generating", total=expected, unit="seq") as bar,
        ):
            outputs = outputs_of(bar, texts, request_ids, spell)
        if not self.config.disable_log_stats:
            log_stats(outputs, time.perf_counter() - started, self.metrics())
        return outputs

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Sampling = None,
        use_tqdm: Progress = True,
        *,
        lora_request: AdapterChoices = None,
        tools: Sequence[Any] | None = None,
        tool_choice: ToolChoice | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[Output]:
        """The assistant's next turn in one conversation, or in each of several.

        `tools` and `tool_choice` replace those of `sampling_params`. `chat_template` is the text
        of a template, to use in place of the model's.
        """
        refuse_keywords(unsupported, self.chat)
        specials, kept = read_tokenization(tokenization_kwargs, add_special_tokens=False)
        variables = chats.template_variables(
            chat_template_kwargs,
            tools=tools,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        pairs = self._paired(submission.as_conversations(messages), sampling_params, kept)
        each = chats.with_tools([params for _, params in pairs], variables, tool_choice)
        texts = [
            self.chat_template.render(conversation, showing_tools(variables, params))
            for (conversation, _), params in zip(pairs, each, strict=True)
        ]
        prompts = self._inputs.encode(texts, add_special_tokens=specials, params=each)
        shown = [text.replace(MARKER, "") for text in texts]
        return self._generate(list(zip(prompts, each, strict=True)), shown, use_tqdm, lora_request)

    def encode(
        self,
        prompts: Sequence[Prompt],
        *,
        add_special_tokens: bool = True,
        truncate_for: SamplingParams | None = None,
    ) -> list[list[int]]:
        """The checked token ids that `generate` would run, with these parameters if given."""
        batch = [prompts] if isinstance(prompts, str | Mapping) else prompts
        each = [truncate_for] * len(batch) if truncate_for else None
        return self._inputs.encode(batch, add_special_tokens=add_special_tokens, params=each)

    def encode_chats(
        self,
        conversations: Sequence[Conversation],
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        truncate_for: SamplingParams | None = None,
    ) -> list[list[int]]:
        """The prompts that `chat` would run, to pass to `stream` or `add_request`."""
        texts = [self.chat_template.render(c, chat_template_kwargs) for c in conversations]
        return self.encode(texts, add_special_tokens=False, truncate_for=truncate_for)

    def stream(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Sampling = None,
        *,
        lora_request: AdapterChoices = None,
    ) -> Generator[Delta, None, None]:
        """Yield completions as they grow, interleaved. Dropping the iterator cancels the rest."""
        # The parameters are copied now, since the caller may assign to them before iterating.
        return self._stream(
            prompts, submission.copied(sampling_params), submission.copied(lora_request)
        )

    def _stream(
        self, prompts: Any, params: Sampling, lora_request: AdapterChoices
    ) -> Generator[Delta, None, None]:
        given = submission.as_prompts(prompts)
        pairs = self._paired([bare_prompt(prompt) for prompt in given], params)
        self._client.agree("stream()", prompts=len(pairs))
        batches = self._batches(pairs, lora_request, streaming=True)
        with closing(Collector(self._client).run(batches, lazy=True)) as updates:
            for update in updates:
                raise_engine_error(update)
                yield delta_of(update)

    def submit(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None,
        listener: Callable[[Delta], object],
        *,
        stream: bool = False,
        lora_request: AdapterChoice = None,
    ) -> Callable[[], None]:
        """Run one prompt in the background. Returns a function that cancels it.

        `listener` hears each sample whole, or with `stream` as it grows, and last of all its
        `finish_reason`. All listeners share one thread. If one raises, its request is cancelled.
        """
        self._client.check_open()
        states = self._process_one(prompt, sampling_params, lora_request, 0, streaming=stream)
        listening = Listening(self._client, self._callbacks, states, listener)
        self._client.submit([states], listening)
        return listening.cancel

    def score(
        self,
        contexts: Prompt | Iterable[Prompt],
        continuations: Prompt | Iterable[Prompt],
        use_tqdm: bool = True,
        *,
        lora_request: AdapterChoices = None,
    ) -> list[Score]:
        """How likely each continuation is after its context. Either may be one for all."""
        self._client.check_open()
        pairs = scoring.encode_pairs(self._inputs, contexts, continuations)
        adapters = self._adapters.resolve_each(lora_request, len(pairs))
        # A pair in the engine has a copy of its context, so the rest wait outside.
        backlog = 4 * self.config.slots * self.config.data_parallel_size
        return scoring.score_pairs(
            self._inputs, self._client, pairs, adapters, backlog=backlog, use_tqdm=use_tqdm
        )

    def add_request(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: AdapterChoice = None,
    ) -> int:
        """Queue one prompt for `step`, and return the id under which it will finish."""
        self._client.check_open()
        if self._client.spans_processes:  # Each would hear of finishes at other steps.
            raise ValueError("add_request and step run within one process: use generate or submit")
        request_id = next(self._request_ids)
        self._stepper.add(self._process_one(prompt, sampling_params, lora_request, request_id))
        return request_id

    def step(self) -> tuple[list[tuple[int, list[int]]], int]:
        """Run one step. Returns `(id, token ids)` for each completion that has finished, and
        the tokens computed if the step had a prompt to read, else minus the tokens sampled."""
        return self._stepper.step()

    def is_finished(self) -> bool:
        """Whether `step` has reported everything that `add_request` queued."""
        return self._stepper.is_finished

    def get_tokenizer(self) -> Any:
        return self._inputs.require_tokenizer("get_tokenizer").hf

    def get_default_sampling_params(self) -> SamplingParams:
        """A new copy of the parameters that a call without any uses."""
        return SamplingParams(**self.sampling_defaults)

    def metrics(self) -> Metrics:
        return total(self._client.metrics())

    def close(self) -> None:
        """Free the weights and the KV pool."""
        self._client.close()
        self._callbacks.close()
        self._adapters.clear()

    exit = close  # nano-vllm's name.

    def fingerprint(self) -> str:
        """A digest of the present weights, the tokenizer and the settings that change results."""
        self._client.agree("fingerprint()")
        engine = engine_fingerprint(self._inputs, self._client, self._updater, self.config)
        default = self._adapters.default
        return digest([engine, dict(self.sampling_defaults), *([default.key] if default else [])])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    if not TYPE_CHECKING:  # Or a type checker would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name in METHODS:
                raise AttributeError(f"LLM.{name} is not supported: {METHODS[name]}")
            return object.__getattribute__(self, name)

    def _process_one(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        lora_request: AdapterChoice,
        index: int,
        *,
        streaming: bool = False,
    ) -> list[RequestState]:
        [(_, params)] = self._paired([prompt], params)
        [ids] = self._inputs.encode([prompt], params=[params])
        adapter = self._adapters.resolve(lora_request)
        return self._inputs.process(
            Request(ids, params, index, streaming=streaming, adapter=adapter)
        )

    def _batches(
        self,
        pairs: list[tuple[Prompt, SamplingParams]],
        lora_request: AdapterChoices,
        *,
        streaming: bool = False,
        add_special_tokens: bool = True,
    ) -> Iterator[SampleGroups]:
        return submission.request_batches(
            self._inputs,
            self.config.data_parallel_size,
            pairs,
            self._adapters.resolve_each(lora_request, len(pairs)),
            streaming=streaming,
            add_special_tokens=add_special_tokens,
        )

    def _paired(
        self, batch: list[T], params: Sampling, kept: int | None = None
    ) -> list[tuple[T, SamplingParams]]:
        params = self.get_default_sampling_params() if params is None else params
        return submission.with_params(batch, params, kept)
