"""Every feature in one batch, on a pool that preempts, among cancels, sleeps and weight updates.

Each sample must equal its solo run: alone, unchunked, without bursts, overlap or a prefix cache,
and with the weights changed, and its KV computed anew, before the same tokens. That holds with
speculation too, which the solo run never has. A new option of a request belongs in
`requests.FEATURES`, and one of an engine in `cases.py`.
"""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("busy", "short", "solo")))
