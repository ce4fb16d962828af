"""A small tokenizer with harmony's tags, and a template with the habits of gpt-oss's own."""

import json
import re

from tokenizers import AddedToken

from tests.support import tokenizers

TAGS = tuple(
    f"<|{name}|>" for name in ("return", "constrain", "channel", "start", "end", "message", "call")
)
# It needs a described function inside its wrapper and a string as an enum's default, takes
# instructions from the first message only, reads `thinking`, refuses that beside both text and a
# call, writes a message's first call only, and names a result after the latest call.
TEMPLATE = """
{{- '<|start|>system<|message|>' + reasoning_effort | default('medium') }}
{%- for tool in tools or [] %}{{ ' ' + tool.function.name + tool.function.description }}
  {%- for p in ((tool.function.parameters or {}).properties or {}).values() %}
    {%- if p.enum and p.default is defined %}{{ ' default: ' + p.default }}{% endif %}
  {%- endfor %}
{%- endfor %}
{{- '<|end|>' }}
{%- set called = namespace(name=none) %}
{%- for m in messages %}
  {%- if 'tool_calls' in m %}
    {%- if m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}
    {%- if m.content or m.thinking %}
      {{- '<|start|>assistant<|channel|>analysis<|message|>' + (m.content or m.thinking) }}
      {{- '<|end|>' }}
    {%- endif %}
    {%- set call = m.tool_calls[0].function %}{% set called.name = call.name %}
    {{- '<|start|>assistant to=functions.' + call.name + '<|channel|>commentary json<|message|>' }}
    {{- call.arguments | tojson + '<|call|>' }}
  {%- elif m.role == 'assistant' %}
    {%- if '<|channel|>' in m.content %}{{ raise_exception('tags') }}{% endif %}
    {{- '<|start|>assistant<|channel|>final<|message|>' + m.content + '<|end|>' }}
  {%- elif m.role == 'tool' %}
    {{- '<|start|>functions.' + called.name + '<|message|>' + m.content + '<|end|>' }}
  {%- elif m.role == 'user' or loop.first %}
    {{- '<|start|>' + m.role + '<|message|>' + m.content + '<|end|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
TURN = "<|start|>assistant"
THINK, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "final"))
NEXT = "<|end|>" + TURN


def harmony_tokenizer():
    hf = tokenizers.byte_level()
    hf.add_tokens([AddedToken(tag, special=True) for tag in TAGS])
    hf.chat_template = TEMPLATE
    return hf


def saying(text):
    """A grammar of one text, in which the tags are tokens. It makes a random model say that."""
    parts = filter(None, re.split(r"(<\|\w+\|>)", text))
    rule = " ".join(f"<[{260 + TAGS.index(p)}]>" if p in TAGS else json.dumps(p) for p in parts)
    return {"type": "lark", "lark": f"start: {rule}"}
