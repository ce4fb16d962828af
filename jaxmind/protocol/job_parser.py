"""What a whole job adds to each of its rows: a prompt template, and defaults for its chats."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from jaxmind.protocol.cells import from_arrow
from jaxmind.protocol.columns import Columns, Layout, find_columns
from jaxmind.protocol.plain import RowParser
from jaxmind.protocol.prompt_template import PromptTemplate
from jaxmind.protocol.reader import open_request
from jaxmind.text.messages import is_conversation, read_messages, standard_role
from jaxmind.validation import brief

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

_TRIAL_CHAT = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class ChatDefaults:
    """Fields of a chat request, for the rows that do not have their own."""

    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.system, str | None):
            raise ValueError(f"system={brief(self.system)} is invalid: use a string")
        if not isinstance(variables := self.chat_template_kwargs, Mapping | None):
            raise ValueError(f"chat_template_kwargs={brief(variables)} is invalid: use an object")

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def under(self, fields: Mapping[str, Any], conversation: object) -> dict[str, Any]:
        """The row's `fields`, with a default wherever neither they nor its messages differ."""
        own = {name: value for name, value in fields.items() if value is not None}
        defaults: dict[str, Any] = {}
        if self.system and "system_prompt" not in own and not _has_system_message(conversation):
            defaults["system"] = self.system
        own_variables = own.get("chat_template_kwargs", {})
        if self.chat_template_kwargs and isinstance(own_variables, dict):
            # A variable such as enable_thinking may also be a field of its own.
            variables = {k: v for k, v in self.chat_template_kwargs.items() if k not in own}
            own["chat_template_kwargs"] = variables | own_variables
        return defaults | own


@dataclass(frozen=True)
class JobParser(RowParser):
    template: PromptTemplate | None = None
    chat_defaults: ChatDefaults = field(default_factory=ChatDefaults)

    @classmethod
    def create(
        cls, columns: Columns, chat: bool, prompt_template: str | None, chat_defaults: ChatDefaults
    ) -> Self:
        """Defaults for chats make every text prompt a chat."""
        chat = chat or bool(chat_defaults)
        if prompt_template is None:
            return cls(columns, chat, None, chat_defaults)
        if columns.prompt_column:
            names = map(columns.option, ("prompt_column", "prompt_template"))
            raise ValueError(f"give only one of {' and '.join(names)}")
        template = PromptTemplate(prompt_template)
        # The template's columns are data, even if they have the names of settings.
        settings = find_columns(columns.setting_columns, template.columns)
        data = (*columns.data_columns, *(name for name in template.columns if name not in settings))
        columns = replace(columns, prompt_column="prompt", data_columns=data)
        return cls(columns, chat, template, chat_defaults)

    @property
    def prompt_sources(self) -> tuple[str, ...]:
        """The columns that a prompt may come from."""
        return self.template.columns if self.template else self.columns.prompts

    def check_chat_defaults(self, llm: "LLM") -> None:
        """Try them once, so that a bad one stops the job and does not fail every row."""
        if self.chat_defaults:
            fields = self.chat_defaults.under({}, _TRIAL_CHAT)
            self._request(_TRIAL_CHAT, open_request(fields), {"max_tokens": 1}, llm)

    def select(self, cells: Mapping[str, Any], layout: Layout) -> tuple[Any, dict[str, Any]]:
        if self.template:
            cells = {k: from_arrow(v) for k, v in cells.items()} if layout == "arrow" else cells
            # As JSON, since in a table a prompt that spells a list of messages is a conversation.
            cells, layout = {**cells, "prompt": self.template.render(cells)}, "json"
        prompt, fields = super().select(cells, layout)
        if not self.chat_defaults:
            return prompt, fields
        if not is_conversation(prompt):
            raise ValueError(
                f"the job's options for chats cannot apply to the prompt {brief(prompt)}: "
                "use text or messages"
            )
        return prompt, self.chat_defaults.under(fields, prompt)


def _has_system_message(conversation: object) -> bool:
    return standard_role(read_messages(conversation)[0]["role"]) == "system"
