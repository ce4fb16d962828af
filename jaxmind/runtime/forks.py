"""A forked child has none of its parent's threads, neither JAX's nor ours, so it would hang."""

import os

from jaxmind.runtime.jax_internals import backends_have_begun_to_start

FORKED = (
    "JAX cannot be used in a process that was forked after it started: use spawn, as in "
    "multiprocessing.get_context('spawn'), and create the engine in the child"
)
_was_forked = False


def refuse_forked_jax() -> None:
    if _was_forked:
        raise RuntimeError(FORKED)


def _note_fork() -> None:
    global _was_forked
    _was_forked = backends_have_begun_to_start()


os.register_at_fork(after_in_child=_note_fork)
