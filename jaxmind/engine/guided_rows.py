"""Grammars inside the engine's loop. A mask depends on the previous token, so these cannot wait for
the output thread."""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxmind.errors import GrammarError
from jaxmind.scheduling.sequence import Sequence
from jaxmind.scheduling.step import Finish, SchedulerOutput, StepOutput
from jaxmind.text.guide import BudgetGuide, Guide
from jaxmind.text.masks import fill_masks


def compute_masks(step: SchedulerOutput, seqs: Mapping[int, Sequence], masks: np.ndarray) -> None:
    """Every earlier step must have advanced the guides."""
    fill_masks(dict(_guides(step, seqs)), masks)


def advance_guides(
    step: SchedulerOutput, seqs: Mapping[int, Sequence], output: StepOutput
) -> dict[int, Finish]:
    """Returns the rows that their grammars end. A token that a grammar rejects is not counted."""
    if not len(step.guided_rows):
        return {}
    ended, tokens, counts = {}, output.tokens[:, 0].tolist(), output.counts.tolist()
    for row, guide in _guides(step, seqs):
        try:
            if counts[row] and guide.advance(tokens[row]):
                ended[row] = Finish("stop")
        except Exception as error:  # One request's grammar must not stop the others.
            cause = str(error) if isinstance(error, GrammarError) else repr(error)
            ended[row], output.counts[row] = Finish("error", GrammarError(cause)), 0
    return ended


def _guides(
    step: SchedulerOutput, seqs: Mapping[int, Sequence]
) -> Iterator[tuple[int, Guide | BudgetGuide]]:
    """Of the guided rows whose sequences are still open."""
    rows = step.guided_rows
    for row, seq_id in zip(rows.tolist(), step.seq_ids[rows].tolist(), strict=True):
        if (seq := seqs.get(seq_id)) and seq.guide:
            yield row, seq.guide
