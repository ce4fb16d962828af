"""A backend for lm-evaluation-harness. It tokenizes and truncates as the `hf` backend does."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any, TypeVar

import jax
import lm_eval.models  # noqa: F401  The built-in backends load only into an empty registry.
import numpy as np
from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxmind.api.llm import LLM
from jaxmind.protocol.field_names import REQUEST_FIELDS
from jaxmind.sampling_params import SamplingParams
from jaxmind.validation import check_int, check_names

logger = logging.getLogger(__name__)

T = TypeVar("T")
Pair = tuple[list[int], list[int]]  # A context and its continuation.
Tokenized = tuple[tuple[str, str] | None, list[int], list[int]]

_SAVE_EVERY = 8192  # Requests whose results reach the harness's cache together.
_SAMPLING = [name for name in REQUEST_FIELDS if name not in ("n", "stop", "max_tokens")]


@register_model("jaxmind")
class JaxmindLM(TemplateLM):
    """`pretrained` is a model, or an LLM that is running. Other keywords are LLM's."""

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
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if str(batch_size) not in ("1", "auto"):  # The harness always gives one.
            logger.warning("jaxmind batches by itself: set max_batch_size in place of batch_size")
        if not isinstance(pretrained, LLM):
            settings = {"max_model_len": max_length, **_on_device(device), **settings}
            if max_batch_size:
                settings["max_num_seqs"] = max_batch_size
            pretrained = LLM(pretrained, **settings)
        elif settings:
            raise ValueError(f"this LLM is already running: leave out {', '.join(settings)}")
        self.llm, self.tokenizer = pretrained, pretrained.tokenizer
        if self.tokenizer is None:
            raise ValueError("lm-eval needs a tokenizer, and this model has none")
        self.max_length = min(max_length or self.llm.max_model_len, self.llm.max_model_len)
        self.max_gen_toks = check_int("max_gen_toks", max_gen_toks, 1)
        self._add_bos, self._prefix = add_bos_token, prefix_token_id
        is_id = isinstance(think_end_token, str) and think_end_token.isdecimal()
        self._think_end = int(str(think_end_token)) if is_id else think_end_token
        if enable_thinking and think_end_token is None:
            logger.warning("Without think_end_token, the thinking counts as part of each answer")
        # The harness's own --seed has seeded NumPy.
        self._seeds = count(np.random.randint(2**31) if seed is None else seed)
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
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            has_bos = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_bos and self._add_bos is not False
        ids = self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)
        bos = self.tokenizer.bos_token_id
        if add_special_tokens and self._add_bos and bos is not None and ids[:1] != [bos]:
            return [bos, *ids]
        return ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        render = partial(
            self.tokenizer.apply_chat_template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_args,
        )
        try:
            return render(chat_history)
        except TemplateError as error:
            logger.warning("Leaving out the system message, as the template says: %s", error)
            return render([message for message in chat_history if message["role"] != "system"])

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        def totals(part: list[Instance]) -> list[float]:
            windows = [self._windows(*request.args) for request in part]
            scores = iter(self._score([pair for own in windows for pair in own], disable_tqdm))
            return [sum(logprob for logprob, _ in islice(scores, len(own))) for own in windows]

        keys = [request.args for request in requests]
        return self._saving("loglikelihood_rolling", totals, requests, keys, _SAVE_EVERY // 32)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        def texts(part: list[Instance]) -> Iterator[str]:
            prompts, params, stops = zip(*(self._plan(*r.args) for r in part), strict=True)
            outputs = self.llm.generate(prompts, params, use_tqdm=not disable_tqdm)
            for output, until in zip(outputs, stops, strict=True):
                if output.error:
                    raise RuntimeError(output.error)
                yield self._answer(output.token_ids, until)

        keys = [request.args for request in requests]
        return self._saving("generate_until", texts, requests, keys, _SAVE_EVERY)

    def _loglikelihood_tokens(
        self, requests: list[Tokenized], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        keys, pairs = [request[0] for request in requests], [request[1:] for request in requests]
        score = partial(self._score, quiet=disable_tqdm)
        return self._saving("loglikelihood", score, pairs, keys, _SAVE_EVERY)

    def _saving(
        self,
        kind: str,
        work: Callable[[list[Any]], Iterable[T]],
        requests: list[Any],
        keys: list[Any],
        every: int,
    ) -> list[T]:
        """The engine takes all requests at once, unless --use_cache wants results on the way."""
        size = len(requests) if self.cache_hook.dbdict is None else every
        results: list[T] = []
        while part := requests[len(results) : len(results) + size]:
            for result in work(part):
                if (key := keys[len(results)]) is not None:
                    self.cache_hook.add_partial(kind, key, result)
                results.append(result)
        return results

    def _score(self, pairs: list[Pair], quiet: bool) -> list[tuple[float, bool]]:
        continuations = [continuation for _, continuation in pairs]
        if (longest := max(map(len, continuations), default=0)) > self.max_length:
            raise ValueError(f"a continuation has {longest} tokens: raise max_length")
        contexts = [context[len(rest) - self.max_length - 1 :] for context, rest in pairs]
        scores = self.llm.score(contexts, continuations, use_tqdm=not quiet)
        return [(score.logprob, score.is_greedy) for score in scores]

    def _windows(self, text: str) -> list[Pair]:
        ids = self.tok_encode(text)
        windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
        return list(map(make_disjoint_window, windows))

    def _plan(
        self, context: str, gen_kwargs: dict[str, Any]
    ) -> tuple[list[int], SamplingParams, list[str]]:
        """The prompt, its parameters, and the strings that end its answer."""
        stated = {name: value for name, value in gen_kwargs.items() if value is not None}
        given = dict(normalize_gen_kwargs(stated, self.max_gen_toks))
        if "min_new_tokens" in given:
            given["min_tokens"] = given.pop("min_new_tokens")
        until, length = list(filter(None, given.pop("until"))), given.pop("max_gen_toks")
        given.setdefault("temperature", float(given["do_sample"]))
        del given["do_sample"]
        if given.pop("num_beams", 1) != 1:
            raise ValueError("num_beams is not supported: leave it out")
        check_names(given, _SAMPLING, "generation argument")
        if length >= self.max_length:
            raise ValueError(
                f"max_gen_toks={length} leaves no room within {self.max_length} tokens"
            )
        # Special tokens leave no text to match, and a stop in the thinking must not end it.
        stops = until if self._think_end is None else []
        special = {
            t.content: i for i, t in self.tokenizer.added_tokens_decoder.items() if t.special
        }
        ids = [*given.pop("stop_token_ids", ()), *(special[s] for s in stops if s in special)]
        given.setdefault("seed", next(self._seeds))
        params = SamplingParams(max_tokens=length, stop=stops, stop_token_ids=ids, **given)
        has_bos = self.tokenizer.bos_token and context.startswith(self.tokenizer.bos_token)
        prompt = self.tok_encode(context, not has_bos and self._add_bos is not False)
        return prompt[length - self.max_length :] or [self.prefix_token_id], params, until

    def _answer(self, ids: list[int], until: list[str]) -> str:
        end = self._think_end
        if isinstance(end, int):
            ids = ids[len(ids) - ids[::-1].index(end) :] if end in ids else ids
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        if isinstance(end, int):
            text, end = text.lstrip(), None
        return postprocess_generated_text(text, until, end)


def _on_device(device: str | None) -> dict[str, Any]:
    """The harness says cuda:0 unless told otherwise, even where there is no GPU."""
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
