"""The names that a request's fields have, here and in OpenAI's API and other engines."""

from typing import Any

from jaxmind.sampling_params import SamplingParams
from jaxmind.settings import names_where

# These ask for arrays, which only a caller in Python can be given.
ARRAY_FIELDS = names_where(SamplingParams, lambda each: each.returns_arrays)
# The fields of SamplingParams that a row or an HTTP request may set.
REQUEST_FIELDS = names_where(
    SamplingParams, lambda each: not (each.returns_arrays or each.python_only)
)
# vLLM's name for each kind of grammar, and its type in a `response_format`.
GRAMMARS = {
    "json": "json_schema",
    "regex": "regex_schema",
    "choice": "choice",
    "grammar": "grammar",
}
GRAMMAR_FIELDS = ("structured_outputs", *(f"guided_{name}" for name in GRAMMARS))
CHAT_FIELDS = (
    *("system", "documents", "enable_thinking", "reasoning_effort"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
)
ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "random_seed": "seed",
    "num_return_sequences": "n",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "stop_words": "stop",
    "guided_decoding": "structured_outputs",
    "json_schema": "guided_json",
    "regex": "guided_regex",
    "system_prompt": "system",
    # Like adapter_name, these take only a name: no request may make the engine read a path.
    "lora_path": "adapter_name",
    "lora_request": "adapter_name",
}

# Fields that would change the answer and that we lack, each with the values that are
# accepted because they have no effect.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (False,),  # Unsupported only in a chat.
    "bad_token_ids": ([],),
    "bad_words_ids": ([],),
    "best_of": (),  # `refuse_the_rest` accepts it if it equals `n`.
    "chat_template": (),
    "ebnf": (),
    "echo": (False,),  # The completions endpoint supports it.
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_whitespace_pattern": (),
    "image_data": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "multi_modal_data": ({},),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "stop_regex": (),
    "structural_tag": (),
    "suffix": ("",),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
# The same for fields that are about the service and not the answer. In a plain row they are data.
UNSUPPORTED_SERVICES: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "moderation": (),
    "prediction": (),
    "priority": (0,),
    "prompt_cache_options": ({}, {"mode": "implicit"}),
    "prompt_cache_retention": ("in_memory",),
    "service_tier": ("auto", "default"),
    **dict.fromkeys(ARRAY_FIELDS, (False,)),
}
