import pytest

from scripts import bench_speculation
from tests.support.checkpoints import SMALL


@pytest.mark.integration
def test_verifying_passes_have_all_their_drafts_and_backed_off_ones_few(tiny, monkeypatch):
    monkeypatch.setattr(bench_speculation, "PROMPT_LEN", 8)
    monkeypatch.setattr(bench_speculation, "REPEATS", 1)
    timings = bench_speculation.compare(tiny().folder, [4], 4, 100, decode_burst=3, seed=0, **SMALL)
    plain, backed_off, verify = (timings[name][0] for name in ("plain", "backed off", "verify"))
    tokens = 4 * 100
    assert plain.draft_tokens == 0 and backed_off.draft_tokens < tokens / 10
    assert verify.draft_tokens > 3.4 * tokens and verify.accepted_draft_tokens < tokens / 20
