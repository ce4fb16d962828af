"""What sessions keep between turns. Tokens and embeddings last until the session ends; the pool
may evict its KV at any time."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field, replace

from jaxmind.errors import RequestError
from jaxmind.lmdeploy.status import Status
from jaxmind.request import EmbedSpan, SessionKV, clip_spans
from jaxmind.validation import brief, check_flag, check_int


@dataclass(frozen=True)
class SessionParam:
    id: Hashable
    step: int = -1  # Tokens of history to keep. A negative or excessive value keeps them all.
    start_flag: bool = True
    end_flag: bool = False
    _: KW_ONLY
    kill_flag: bool = False  # As in TurboMind, only `ModelRequest.end` kills a session.

    def __post_init__(self) -> None:
        if not isinstance(self.id, Hashable):
            raise ValueError(f"id={brief(self.id)} is invalid: use an integer or a string")
        check_int("step", self.step)
        for name in ("start_flag", "end_flag", "kill_flag"):
            check_flag(name, getattr(self, name))


@dataclass(frozen=True)
class History:
    tokens: list[int] = field(default_factory=list)
    spans: tuple[EmbedSpan, ...] = ()
    session_kv: SessionKV | None = None
    replica: int | None = None
    next_seed: int | None = None  # For a turn that brings none.

    def rewound(self, step: int) -> "History":
        if not 0 <= step < len(self.tokens):
            return self
        return replace(
            self,
            tokens=self.tokens[:step],
            spans=clip_spans(self.spans, 0, step),
            session_kv=self.session_kv and self.session_kv.truncated(step),
        )


class Sessions:
    def __init__(self, forget: Callable[[int, SessionKV], None]) -> None:
        self._forget = forget
        self._stored: dict[Hashable, History] = {}
        self._busy: dict[Hashable, bool] = {}  # True if the session ends with its turn.
        self._lock = threading.RLock()  # The garbage collector may discard a session at any time.

    @property
    def idle(self) -> int:
        with self._lock:
            return len(self._stored) - sum(key in self._stored for key in list(self._busy))

    def tokens(self, key: Hashable) -> list[int] | None:
        history = self._stored.get(key)
        return history.tokens if history else None

    def claim(self, param: SessionParam) -> History:
        """Begin a turn, and return the history that it builds on. `release` must follow."""
        with self._lock:
            if param.id in self._busy:
                message = f"session {param.id!r} has a request in flight"
                raise RequestError(message, "request_conflict")
            history = History() if param.start_flag else self._stored.get(param.id)
            if history is None:
                raise RequestError(f"there is no session {param.id!r}: set start_flag")
            self._busy[param.id] = False
            return history.rewound(int(param.step))

    def release(self, key: Hashable, history: History | None = None, *, end: bool = False) -> None:
        """End a turn. Without a new history, the session stays as it was."""
        with self._lock:
            if history:
                self._store(key, history)
            if self._busy.pop(key) or end:
                self._store(key, None)

    def end(self, key: Hashable) -> Status:
        with self._lock:
            if key in self._busy:
                return Status.CONFLICT
            if key not in self._stored:
                return Status.INVALID
            self._store(key, None)
            return Status.OK

    def discard(self, key: Hashable) -> None:
        """End a session now, or once its turn is over."""
        with self._lock:
            if self.end(key) == Status.CONFLICT:
                self._busy[key] = True

    def _store(self, key: Hashable, new: History | None) -> None:
        old = self._stored.pop(key, None)
        if new:
            self._stored[key] = new
        kept = new.session_kv.keys if new and new.session_kv else None
        if old and old.session_kv and old.session_kv.keys is not kept and old.replica is not None:
            self._forget(old.replica, old.session_kv)
