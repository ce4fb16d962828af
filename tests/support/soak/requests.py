"""Seeded requests that mix the features."""

import random
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxmind import SamplingParams
from jaxmind.request import EmbedSpan, Request
from tests.support import tokenizers
from tests.support.checkpoints import VOCAB
from tests.support.harmony import TURN

THINK = tokenizers.byte_level().encode("\n<think>", add_special_tokens=False)
LETTERS = list("abcdefghijklmnopqrstuvwxyz")
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}
TOOLS = [{"name": "f"}, {"name": "g"}]
EMBEDS = np.random.default_rng(0).normal(size=(3, 48)).astype(np.float32)
# Fields of SamplingParams, and of Request.
FEATURES = {
    "greedy": ({"temperature": 0}, {}),
    "filters": ({"top_k": 20, "top_p": 0.9, "min_p": 0.01}, {}),
    "penalties": ({"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": -1}, {}),
    "bans": ({"logit_bias": {65: 9, 66: 9}, "bad_words": ["bb", "cb"]}, {"banned_ids": (5, 6)}),
    "stop strings": ({"stop": LETTERS[:12], "min_tokens": 2}, {}),
    "allowed tokens": ({"allowed_token_ids": range(40, 210)}, {}),
    "shown stops": ({"include_stop_str_in_output": True, "skip_special_tokens": False}, {}),
    "gbnf": ({"response_format": {"type": "grammar", "grammar": 'root ::= "x" root? [y-z]'}}, {}),
    "stop tokens": ({"stop_token_ids": range(200, 215), "min_tokens": 1}, {}),
    "logprobs": ({"logprobs": 2}, {}),
    "sampled logprobs": ({"logprobs": 0, "logprobs_mode": "sampled"}, {}),
    "prompt logprobs": ({"prompt_logprobs": 1}, {}),
    "samples": ({"n": 3}, {}),
    "seed stream": ({"seed_stream": 5}, {}),
    "regex": ({"response_format": {"type": "regex_schema", "regex_schema": "[a-z]{4,9}"}}, {}),
    "schema": ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, {}),
    "tool calls": ({"tools": TOOLS, "tool_choice": "required", "tool_call_parser": "mistral"}, {}),
    "thinking": (
        {"thinking_token_budget": 3, "spare_thinking": True, "separate_reasoning": False},
        {},
    ),
    "processor": ({"processor_args": (4.0,)}, {}),
    "hidden states": ({"hidden_states": True}, {}),
    "logits": ({}, {"outputs": {"logits": 1}}),
    "embeddings": ({}, {"input_embeds": (EmbedSpan(0, EMBEDS[:1]), EmbedSpan(1, EMBEDS[1:]))}),
    "scoring": ({"prompt_logprobs": 0, "max_tokens": 1}, {"context_len": 3, "last_target": 7}),
    "session": ({}, {"keeps_session_kv": True}),
    "streaming": ({}, {"streaming": True}),
}
# No step speculates while a row has any other of the features, or reads a long prompt.
BURSTING = "greedy", "filters", "penalties", "bans", "logprobs", "samples", "processor", "session"


def favour_the_first_token(logits, state):
    return logits + state.args[0] * (jnp.arange(VOCAB) == state.tokens[0])


def random_request(rng, index, sessions, adapters, speculates):
    openings = [random.Random(i).choices(range(250), k=35) for i in range(3)]
    prompt = rng.choice(openings)[: rng.choice([3, 17, 35])]
    prompt += rng.choices(range(250), k=rng.choice([0, 0, 1, 9]))
    params, fields = {"seed": index, "max_tokens": rng.choice([2, 9, 24])}, {}
    others = rng.sample(BURSTING if speculates else list(FEATURES), 2)
    if speculates and index % 2 == 0:  # A random model repeats itself if it has little choice.
        params |= {"allowed_token_ids": range(65, 69), "max_tokens": 30}
    else:
        others.insert(0, list(FEATURES)[index // (1 + speculates) % len(FEATURES)])
    for name in others:
        params, fields = params | FEATURES[name][0], fields | FEATURES[name][1]
    params["min_tokens"] = min(params.get("min_tokens", 0), params["max_tokens"])
    if "thinking_token_budget" in params:
        prompt += THINK
    if sessions and "input_embeds" not in fields and rng.random() < 0.5:
        tokens, fields["session_kv"] = sessions.pop()
        prompt = tokens + prompt[:2]
    if adapters:
        fields["adapter"] = rng.choice([None, *adapters])
    return Request(prompt, SamplingParams(**params), index, **fields)


def fitted(request, llm):
    """For a model of another hidden size, and for one whose replies are in harmony."""
    prompt, params, hidden = request.prompt, request.params, llm._inputs.spec.hidden
    is_guided = params.tools or params.response_format or params.thinking_token_budget
    if is_guided and llm._inputs.replies_have_headers:  # Its headers take many tokens.
        prompt = prompt + llm.tokenizer.encode(TURN, add_special_tokens=False)
        params = replace(params, tool_call_parser=None, max_tokens=params.max_tokens + 16)
    spans = (EmbedSpan(at, np.tile(rows, 2)[:, :hidden]) for at, rows in request.input_embeds)
    return replace(request, prompt=prompt, params=params, input_embeds=tuple(spans))
