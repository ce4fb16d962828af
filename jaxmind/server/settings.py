"""What the server's operator decides. This imports nothing heavy, to keep `--help` quick."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxmind.sampling_params import whole_answer_params
from jaxmind.validation import check_float, check_int

API_KEY_VARIABLE = "JAXMIND_API_KEY"


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 8 << 20
    max_queue: int = 1024
    shutdown_timeout: float = 20.0
    defaults: Mapping[str, Any] = field(default_factory=dict)  # Fields of SamplingParams.

    def __post_init__(self) -> None:
        check_int("--port", self.port, 0, 65535)
        check_int("--max-body-bytes", self.max_body_bytes, 1)
        check_int("--max-queue", self.max_queue, 0)
        check_float("--shutdown-timeout", self.shutdown_timeout, 0, 86400)
        whole_answer_params(self.defaults)  # Raises if a default is invalid.
        # An unset shell variable gives an empty host or key, which must not open the server to all.
        if not self.host:
            raise ValueError("--host is empty: use 127.0.0.1, or 0.0.0.0 for every interface")
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise ValueError(
                f"the API key (--api-key or {API_KEY_VARIABLE}) is empty or cannot go in a header: "
                "use ASCII without spaces"
            )
