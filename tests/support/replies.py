"""Runs the parser of replies as the engine does, but without one."""

import json

from jaxmind import SamplingParams
from jaxmind.text.replies.style import ReplyStyle
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.text.transcript import Transcript

_TYPES = {
    "city": {"type": "string"},
    "zip": {"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "hours": {"type": "array"},
    "where": {"type": "object"},
}
_PARAMETERS = {
    "type": "object",
    "properties": {name: {**schema, "description": name} for name, schema in _TYPES.items()},
    "$defs": {"Zip": {"type": "string"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}
    for name, parameters in (
        ("weather", _PARAMETERS),
        ("now", {"type": "object", "properties": {}}),
    )
]


def joined(parts):
    """The content, the reasoning, the calls as pairs, and whether the thought was unfinished."""
    thoughts = [part.reasoning for part in parts if part.reasoning is not None]
    functions = [call["function"] for part in parts for call in part.tool_calls]
    return (
        "".join(part.content for part in parts),
        "".join(thoughts) if thoughts else None,
        [(function["name"], json.loads(function["arguments"])) for function in functions],
        parts[-1].reasoning_unfinished,
    )


class Replies:
    def __init__(self, hf):
        self.hf, self.tokenizer = hf, Tokenizer(hf)
        self.style = ReplyStyle(self.tokenizer)

    def encode(self, text):
        return self.hf.encode(text, add_special_tokens=False)

    def parse(self, text, prompt="Q", stop_token="", **fields):
        """The reply's parts, which must be the same for each token alone, for each character
        alone, and for every cut into two pieces."""
        tools, _ = self.style.tool_use(SamplingParams(**{"tools": TOOLS, **fields}))
        new_parser = self.style.parsers(self.encode(prompt))

        def run(pieces):
            parser = new_parser(tools)
            parts = [parser.push(piece) for piece in pieces[:-1]]
            return joined([*parts, parser.push(pieces[-1], is_last=True, stop_token=stop_token)])

        tokens = self.encode(text)
        [whole] = self._marked([tokens], prompt)
        expected = run([whole])
        assert run(self._marked([[token] for token in tokens], prompt) or [""]) == expected
        assert run([*whole, ""]) == expected
        for cut in range(len(whole)):
            assert run([whole[:cut], whole[cut:]]) == expected, cut
        return expected

    def _marked(self, runs, prompt):
        special = {token: text for text, token in self.tokenizer.special_ids.items()}
        decode, marks = self.tokenizer.decode, self.style.marks
        transcript, pieces = Transcript(decode, self.encode(prompt), (), special, marks), []
        for run in runs:
            transcript.push(run)
            transcript.take()
            pieces.append(transcript.marked)
        return pieces
