"""Chat templates in the styles that published models have, written with SmolLM2's tokens."""

# As Qwen's and Llama 3's: skips unknown roles, lists tools, and quotes arguments with tojson.
TOOLS = """
{%- if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages if m.role in ("system", "user", "assistant", "tool") %}
<|im_start|>{{ m.role }}
{{ m.content | trim }}
{%- for call in m.tool_calls %}<call>{{ call.function.name }} {{ call.function.arguments | tojson }}
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

# As DeepSeek's: gathers system messages, strips earlier thinking, and needs arguments as text.
THINKING = """
{%- for m in messages if m.role == "system" %}{{ m.content }}{% endfor %}
{%- for m in messages %}
{%- if m.role in ("user", "tool") %}<|im_start|>{{ m.content }}<|im_end|>
{%- elif m.role == "assistant" %}{{ m.content.split("</think>")[-1] }}
{%- for call in m.tool_calls %}{{ call.function.name + ":" + call.function.arguments }}{% endfor %}
{{- "<|endoftext|>" }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<think>{% endif %}"""

# As Mistral's: moves a leading system message into the last turn, and skips any other.
INSTRUCTIONS = """
{%- for m in messages %}
{%- if m.role in ("user", "tool") %}<|im_start|>
{%- if loop.last and messages[0].role == "system" %}{{ messages[0].content }} {% endif %}
{{- m.content }}<|im_end|>
{%- elif m.role == "assistant" %} {{ m.content }}<|endoftext|>
{%- endif %}
{%- endfor %}"""

# As Hermes's and Qwen's, with tags that any tokenizer can spell.
HERMES = """
{%- if tools %}[tools]{{ tools | map(attribute="function") | map(attribute="name") | join(" ") }}
{% endif %}
{%- for m in messages %}[{{ m.role }}]{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{% endfor %}
{%- if add_generation_prompt %}[assistant]{% if enable_thinking %}<think>{% endif %}{% endif %}"""

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def tool_call(arguments, content=""):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}
