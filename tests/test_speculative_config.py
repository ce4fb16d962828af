import pytest

from jaxmind.cli.options import resolve
from jaxmind.config import EngineConfig
from jaxmind.settings import values_where


def read(keys):
    return EngineConfig.from_keywords({"speculative_config": keys}).speculative_config


@pytest.mark.parametrize(
    ("keys", "method", "lengths"),
    [
        ({"method": "ngram"}, "ngram", (5, 5)),
        ({"method": "ngram", "prompt_lookup_max": 4}, "ngram", (4, 4)),
        ({"method": "ngram_gpu", "prompt_lookup_min": 2, "model": None}, "ngram", (2, 2)),
        ({"model": "[ngram]", "prompt_lookup_min": 2, "prompt_lookup_max": 7}, "ngram", (2, 7)),
        ({"method": "suffix", "prompt_lookup_min": 40}, "suffix", (40, 40)),
        ({"method": "suffix", "prompt_lookup_max": 1, "enforce_eager": False}, "suffix", (1, 1)),
    ],
)
def test_vllms_spellings(keys, method, lengths):
    config = read(keys)
    assert (config.method, config.match_lengths) == (method, lengths)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("suffix", "speculative_config='suffix' is invalid: use a dict"),
        ({"num_speculative_tokens": 3}, "give a method"),
        ({"method": "eagle3"}, "method='eagle3' is invalid: use one of 'suffix'"),
        ({"method": ["suffix"]}, "method=.* is invalid"),
        ({"model": "org/draft"}, "model='org/draft' is not supported: no draft model"),
        ({"method": "suffix", "model": "ngram"}, "model and method differ"),
        ({"method": "suffix", "num_speculative_tokens": 0}, "an integer from 1 to 15"),
        ({"method": "suffix", "num_speculative_token": 2}, "mean 'num_speculative_tokens'"),
        ({"method": "suffix", "suffix_decoding_max_tree_depth": 24}, "use prompt_lookup_max"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "min=3 exceeds"),
        ({"method": "qwen3_next_mtp", "prompt_lookup_max": 2}, "mtp looks nothing up"),
        ({"method": "suffix", "adaptive": "no"}, "adaptive='no' is invalid"),
    ],
)
def test_bad_keys_are_refused_by_name(keys, message):
    with pytest.raises(ValueError, match=message):
        read(keys)


def test_a_flag_replaces_the_presets_value():
    settings, _ = resolve("speculative")
    assert EngineConfig(**settings).speculative_config.method == "suffix"
    settings, _ = resolve("speculative", speculative_config={"method": "ngram"})
    assert EngineConfig(**settings).speculative_config.method == "ngram"


def test_a_job_may_resume_with_or_without_it():
    configs = EngineConfig(), EngineConfig(speculative_config={"method": "suffix"})
    plain, speculative = (values_where(c, lambda each: each.changes_results) for c in configs)
    assert plain == speculative
