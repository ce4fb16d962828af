"""A backend for lm-evaluation-harness. It tokenizes and truncates as the `hf` backend does."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import Any, TypeVar

import jax

# The harness registers its own backends only if its registry is empty, so they must come first.
import lm_eval.models  # noqa: F401
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import CacheHook, TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxmind.api.llm import LLM
from jaxmind.engine.adapters import AdapterChoice
from jaxmind.engine.fingerprint import digest
from jaxmind.protocol.field_names import REQUEST_FIELDS
from jaxmind.sampling_params import SamplingParams
from jaxmind.seeds import check_seed
from jaxmind.text.replies.style import ReplyStyle
from jaxmind.tools import TOOL_FIELDS
from jaxmind.validation import check_int, check_names

logger = logging.getLogger(__name__)

T = TypeVar("T")
TokenPair = tuple[list[int], list[int]]  # A context and its continuation.
TokenizedRequest = tuple[tuple[str, str] | None, list[int], list[int]]

_SAVE_EVERY = 8192  # Results are saved to the harness's cache after this many requests.
_NOT_FOR_TASKS = (
    *("n", "stop", "max_tokens", "tool_call_parser", *TOOL_FIELDS),
    # The backend itself truncates prompts, and cuts and decodes answers.
    *("truncate_prompt_tokens", "include_stop_str_in_output"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)
_SAMPLING = [name for name in REQUEST_FIELDS if name not in _NOT_FOR_TASKS]
# The `hf` backend takes these from generation_config.json if a task does not set them.
_INHERITED = ("top_k", "top_p", "min_p", "repetition_penalty")
_TRANSFORMERS_TOP_K = 50  # What `generate` samples with when nothing sets top_k.


@register_model("jaxmind")
class JaxmindLM(TemplateLM):
    """`pretrained` is a folder, a hub id or a running LLM. Other keywords are passed to
    `start_engine`, which makes an LLM of a folder or a hub id."""

    def __init__(
        self,
        pretrained: str | LLM,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        seed: int | None = None,
        lora_request: AdapterChoice = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        start_engine: Callable[..., LLM] = LLM,
        **settings: Any,
    ) -> None:
        super().__init__()
        if str(batch_size) not in ("1", "auto"):  # The harness always passes a batch size.
            logger.warning("jaxmind batches by itself: set max_batch_size in place of batch_size")
        if max_length is not None:
            check_int("max_length", max_length, 1)
        if not isinstance(pretrained, LLM):
            settings = {"max_model_len": max_length, **_device_settings(device), **settings}
            if max_batch_size:
                settings["max_num_seqs"] = max_batch_size
            pretrained = start_engine(pretrained, **_with_lora_path(settings, lora_request))
        else:
            unused = list(settings)
            if max_batch_size:
                unused.append("max_batch_size")
            if device:
                unused.append("device")
            if unused:
                raise ValueError(f"this LLM is already running: leave out {', '.join(unused)}")
        if pretrained.codec is None:
            raise ValueError("lm-eval needs a tokenizer, and this model has none")
        self.llm, self._codec, self.tokenizer = pretrained, pretrained.codec, pretrained.tokenizer
        self._lora_request = lora_request
        self._version()  # An unknown adapter fails now.
        self.max_length = max_length or self.llm.max_model_len
        if self.max_length > self.llm.max_model_len:
            raise ValueError(
                f"max_length={max_length} is more than the {self.llm.max_model_len} tokens that "
                f"the engine takes: lower it, or {_how_to_lengthen(self.llm)}"
            )
        self._how_to_lengthen = "raise max_length" if max_length else _how_to_lengthen(self.llm)
        self.truncated: Counter[str] = Counter()  # The number of truncated requests, by kind.
        self.max_gen_toks = check_int("max_gen_toks", max_gen_toks, 1)
        self._add_bos, self._prefix = add_bos_token, prefix_token_id
        is_id = isinstance(think_end_token, str) and think_end_token.isdecimal()
        self._think_end = int(str(think_end_token)) if is_id else think_end_token
        # The text of such a reply has the words of its headers, which no task expects.
        self._scores_content = think_end_token is None and ReplyStyle(self._codec).has_headers
        if enable_thinking and think_end_token is None and not self._scores_content:
            logger.warning("Without think_end_token, the thinking counts as part of each answer")
        seed = None if seed is None else check_seed("seed", seed)
        # The harness's own --seed has seeded NumPy.
        self._seeds = count(np.random.randint(2**31) if seed is None else seed)
        self._given_seed = seed
        self._cache_prefixes: dict[object, str] = {}  # By `_version`.
        self._moved_system_message = False
        self._template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = enable_thinking

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        choices = self._prefix, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        return next(token for token in choices if token is not None)

    @property
    def tokenizer_name(self) -> str:
        """The key under which --cache_requests stores rendered chats. It must therefore include
        everything that affects the rendering."""
        template = [self.tokenizer.chat_template, self.tokenizer.special_tokens_map]
        name = self.tokenizer.name_or_path.replace("/", "__")
        options = self._template_args, self.llm.config.parse_special_tokens
        return f"{name}-{digest([template, options])}"

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        """The harness keys --use_cache on the request alone, so the model is added to each key."""
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is not None:
            cache_hook.dbdict.encode_key = lambda request: f"{self._cache_prefix()}-{request}"

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds this to the `config` of its results."""
        return {"max_length": self.max_length, "truncated": dict(self.truncated)}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            has_bos = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_bos and self._add_bos is not False
        [ids] = self._codec.encode([string], add_special_tokens=add_special_tokens)
        bos = self.tokenizer.bos_token_id
        if add_special_tokens and self._add_bos and bos is not None and ids[:1] != [bos]:
            return [bos, *ids]
        return ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        variables = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
            **self._template_args,
        }
        try:
            return self.llm.chat_template.render(chat_history, variables)
        except ValueError as error:
            # The template may have no system role. The harness sends a task's description as a
            # system message, and the user cannot change that, so merge it into the first user's
            # message and try again.
            if [message["role"] for message in chat_history[:2]] != ["system", "user"]:
                raise
            system, first, *rest = chat_history
            joined = first | {"content": f"{system['content']}\n\n{first['content']}"}
            prompt = self.llm.chat_template.render([joined, *rest], variables)
            if not self._moved_system_message:
                self._moved_system_message = True
                logger.warning("Putting the system message before the user's text, as %s", error)
            return prompt

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        def totals(chunk: list[Instance]) -> list[float]:
            windows = [self._windows(*request.args) for request in chunk]
            split = sum(len(own) > 1 for own in windows)
            self._report_truncation("texts", split, len(chunk), "are scored in several windows")
            scores = iter(self._score([pair for own in windows for pair in own], disable_tqdm))
            return [sum(logprob for logprob, _ in islice(scores, len(own))) for own in windows]

        keys = [request.args for request in requests]
        return self._run_and_cache(
            "loglikelihood_rolling", totals, requests, keys, _SAVE_EVERY // 32
        )

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        def texts(chunk: list[Instance]) -> Iterator[str]:
            whole, params, stops = zip(
                *(self._prepare_generation(*r.args) for r in chunk), strict=True
            )
            prompts = self._truncate("prompts", whole, [p.max_tokens for p in params])
            outputs = self.llm.generate(
                prompts, params, use_tqdm=not disable_tqdm, lora_request=self._lora_request
            )
            cut = unfinished = 0
            for output, until in zip(outputs, stops, strict=True):
                if output.error:
                    raise RuntimeError(output.error)
                if self._scores_content:
                    answer, stopped = output.content, False
                else:
                    # With think_end_token the engine gets no stops, so it can run to the length
                    # limit although the answer has already reached a stop.
                    answer, stopped = self._extract_answer(output.token_ids, until)
                cut += output.finish_reason == "length" and not stopped
                unfinished += output.reasoning_unfinished
                yield "" if output.reasoning_unfinished else answer
            self._report_truncation("answers", cut, len(chunk), "are cut short")
            self._report_truncation("thoughts", unfinished, len(chunk), "never end")

        keys = [request.args for request in requests]
        return self._run_and_cache("generate_until", texts, requests, keys, _SAVE_EVERY)

    def _loglikelihood_tokens(
        self, requests: list[TokenizedRequest], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        keys = [key for key, _, _ in requests]
        pairs = [(context, continuation) for _, context, continuation in requests]
        score = partial(self._score, quiet=disable_tqdm)
        return self._run_and_cache("loglikelihood", score, pairs, keys, _SAVE_EVERY)

    def _run_and_cache(
        self,
        kind: str,
        work: Callable[[list[Any]], Iterable[T]],
        requests: list[Any],
        keys: list[Any],
        save_every: int,
    ) -> list[T]:
        """Run `work` on all requests at once. With --use_cache, run them in chunks of `save_every`,
        and save each chunk's results to the cache."""
        size = len(requests) if self.cache_hook.dbdict is None else save_every
        results: list[T] = []
        version = self._version()
        while chunk := requests[len(results) : len(results) + size]:
            done = list(work(chunk))
            if self.cache_hook.dbdict is not None and self._version() != version:
                raise RuntimeError(
                    "the weights changed while requests ran, so their results cannot be cached: "
                    "call update_weights between evaluations, or leave out use_cache"
                )
            for result in done:
                if (key := keys[len(results)]) is not None:
                    self.cache_hook.add_partial(kind, key, result)
                results.append(result)
        return results

    def _version(self) -> tuple[int, str | None]:
        return self.llm.num_weight_updates, self.llm.adapter_version(self._lora_request)

    def _cache_prefix(self) -> str:
        if (version := self._version()) not in self._cache_prefixes:
            lengths = self.max_length, self.max_gen_toks
            options = self._add_bos, self._prefix, self._think_end, self._given_seed
            adapter = [version[1]] if self._lora_request else []
            parts = [self.llm.fingerprint(), lengths, options, *adapter]
            self._cache_prefixes = {version: digest(parts)}
        return self._cache_prefixes[version]

    def _score(self, pairs: list[TokenPair], quiet: bool) -> list[tuple[float, bool]]:
        continuations = [continuation for _, continuation in pairs]
        if (longest := max(map(len, continuations), default=0)) > self.max_length:
            raise ValueError(f"a continuation has {longest} tokens: {self._how_to_lengthen}")
        # A continuation's last token is scored but is never an input, so it needs no room.
        reserved = [len(continuation) - 1 for continuation in continuations]
        contexts = self._truncate("contexts", [context for context, _ in pairs], reserved)
        scores = self.llm.score(contexts, continuations, not quiet, lora_request=self._lora_request)
        return [(score.logprob, score.is_greedy) for score in scores]

    def _truncate(
        self, kind: str, inputs: Sequence[list[int]], reserved: Sequence[int]
    ) -> list[list[int]]:
        """Cut the start off each input, so that it and its `reserved` tokens fit in max_length."""
        limits = [self.max_length - num_reserved for num_reserved in reserved]
        kept = [ids[-limit:] for ids, limit in zip(inputs, limits, strict=True)]
        cut = sum(len(end) < len(ids) for end, ids in zip(kept, inputs, strict=True))
        self._report_truncation(kind, cut, len(inputs), "lose their beginning")
        return kept

    def _report_truncation(self, kind: str, cut: int, total: int, effect: str) -> None:
        if not cut:
            return
        self.truncated[kind] += cut
        cause = f"by the limit of {self.max_length} tokens: {self._how_to_lengthen}"
        if kind == "answers":
            cause = "by max_gen_toks: raise it in --gen_kwargs"
        elif kind == "thoughts":
            first = "" if self._scores_content else "set think_end_token, and "
            cause = (
                f"so their answers are empty: {first}in --gen_kwargs raise "
                "max_gen_toks or set thinking_token_budget"
            )
        logger.warning("%d of %d %s %s, %s", cut, total, kind, effect, cause)

    def _windows(self, text: str) -> list[TokenPair]:
        ids = self.tok_encode(text)
        windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
        return list(map(make_disjoint_window, windows))

    def _prepare_generation(
        self, context: str, gen_kwargs: dict[str, Any]
    ) -> tuple[list[int], SamplingParams, list[str]]:
        """The whole prompt, its parameters, and the strings that end its answer."""
        stated = {name: value for name, value in gen_kwargs.items() if value is not None}
        given = dict(normalize_gen_kwargs(stated, self.max_gen_toks))
        if "min_new_tokens" in given:
            given["min_tokens"] = given.pop("min_new_tokens")
        until = [stop for stop in given.pop("until") if stop]
        length = given.pop("max_gen_toks")
        given = self._sampling_defaults(given.pop("do_sample")) | given
        if given.pop("num_beams", 1) != 1:
            raise ValueError("num_beams is not supported: leave it out")
        check_names(given, _SAMPLING, "generation argument")
        if length >= self.max_length:
            raise ValueError(
                f"max_gen_toks={length} leaves no room within {self.max_length} tokens: "
                f"lower it, or {self._how_to_lengthen}"
            )
        if self.tokenizer.eos_token and not given.get("ignore_eos"):
            # A model may write EOS's text in ordinary tokens.
            until.append(self.tokenizer.eos_token)
        # A stop must not end the thinking, so with think_end_token the stops are applied
        # afterwards.
        stops = until if self._think_end is None else []
        if self._scores_content:
            given.setdefault("spare_thinking", True)
        given.setdefault("seed", next(self._seeds))
        params = SamplingParams(max_tokens=length, stop=stops, **given)
        has_bos = self.tokenizer.bos_token and context.startswith(self.tokenizer.bos_token)
        prompt = self.tok_encode(context, not has_bos and self._add_bos is not False)
        return prompt or [self.prefix_token_id], params, until

    def _sampling_defaults(self, do_sample: bool) -> dict[str, Any]:
        """As in the `hf` backend, the task alone decides whether to sample."""
        declared = self.llm.sampling_defaults
        inherited = {name: declared[name] for name in _INHERITED if name in declared}
        if not do_sample:
            return {**inherited, "temperature": 0.0}
        temperature = declared.get("temperature") or 1.0
        return {"top_k": _TRANSFORMERS_TOP_K, **inherited, "temperature": temperature}

    def _extract_answer(self, ids: list[int], until: list[str]) -> tuple[str, bool]:
        """The text between the thinking and the first stop, and whether it has such a stop."""
        end = self._think_end
        if isinstance(end, int):
            answering = end in ids
            if answering:
                answer_length = ids[::-1].index(end)  # The tokens after its last occurrence.
                ids = ids[len(ids) - answer_length :]
            text, shown = self._decode(ids, until)
            text = text.lstrip()
        else:
            text, shown = self._decode(ids, [*until, end or ""])
            answering = not end or end in text
            text = postprocess_generated_text(text, None, end)
        # Apply the stops that contain a special token first. The others are applied after the
        # special tokens are removed, so that they cannot match inside one.
        special_stops = [stop for stop in until if any(token in stop for token in shown)]
        answer = postprocess_generated_text(text, special_stops, None)
        stopped = answer != text
        for token in shown:
            answer = answer.replace(token, "")
        stopped |= any(stop in answer for stop in until)
        return postprocess_generated_text(answer, until, None), answering and stopped

    def _decode(self, ids: list[int], markers: list[str]) -> tuple[str, list[str]]:
        """Decode, keeping only the special tokens that occur in `markers`. Returns the text, and
        the special tokens that it kept."""
        generated = set(ids)
        special = {i: text for text, i in self._codec.special_ids.items() if i in generated}
        shown = {i: text for i, text in special.items() if any(text in m for m in markers)}
        if not shown:
            return self.tokenizer.decode(ids, skip_special_tokens=True), []
        visible = [i for i in ids if i in shown or i not in special]
        return self.tokenizer.decode(visible, skip_special_tokens=False), list(shown.values())


def _how_to_lengthen(llm: LLM) -> str:
    if llm.config.max_model_len == llm.max_model_len:
        return "raise the engine's max_model_len, which with None is the model's whole context"
    return (
        "enlarge the KV pool if that is what caps the length; to pass the model's context, "
        "set max_model_len with allow_long_max_model_len"
    )


def _with_lora_path(settings: dict[str, Any], lora_request: AdapterChoice) -> dict[str, Any]:
    """The `hf` backend calls an adapter `peft`, and the `vllm` backend `lora_local_path`."""
    names = [name for name in ("lora_path", "peft", "lora_local_path") if name in settings]
    if len(names) > 1:
        raise ValueError(f"{' and '.join(names)} clash: give one")
    if settings.get("lora_modules") and not lora_request:
        raise ValueError("no task chooses among lora_modules: name one adapter with lora_path")
    return {"lora_path" if name in names else name: value for name, value in settings.items()}


def _device_settings(device: str | None) -> dict[str, Any]:
    """LLM's settings for the harness's --device. Its default is cuda:0 even without a GPU, so that
    value selects whatever JAX has."""
    kind, _, index = (device or "cuda").partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise ValueError(f"device={device!r} is invalid: use cpu, cuda or cuda:N")
    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")
        if jax.default_backend() != "cpu":
            raise ValueError(
                "device='cpu' comes too late, as JAX is running: set JAX_PLATFORMS=cpu"
            )
    return {"devices": [int(index)]} if int(index or 0) else {}
