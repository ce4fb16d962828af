from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxmind.config import EngineConfig
from jaxmind.runtime.devices import _choose_backend
from pallas_kernels import backends
from pallas_kernels.backends import obstacle


def card(name, capability):
    return SimpleNamespace(compute_capability=capability, device_kind=name, platform="gpu")


def test_obstacles_name_their_cause(monkeypatch):
    h100, a100, b200 = card("H100", "9.0"), card("A100", "8.0"), card("B200", "10.0")
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    monkeypatch.setattr(backends, "find_spec", lambda _: True)
    assert obstacle("hopper", h100, "bfloat16") is None
    assert not any(obstacle("portable", gpu, "float16") for gpu in (h100, a100, b200))
    assert "A100" in obstacle("hopper", a100, "bfloat16")
    assert "float32" in obstacle("hopper", h100, "float32")
    for old in (card("T4", "7.5"), card("MI300", "gfx942"), jax.devices()[0]):
        assert "Ampere" in obstacle("portable", old, "float16")
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    assert "needs jax-triton" in obstacle("portable", a100, "float16")
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "pip install -U" in obstacle("hopper", h100, "bfloat16")


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("H100", "9.0", "hopper"),
        ("A100", "8.0", "portable"),
        ("L40S", "8.9", "portable"),
        ("B200", "10.0", "portable"),
        ("T4", "7.5", "xla"),
    ],
)
def test_each_card_gets_its_fastest_backend(monkeypatch, caplog, name, capability, expected):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    monkeypatch.setattr(backends, "find_spec", lambda _: True)
    chosen = _choose_backend(EngineConfig(), card(name, capability), jnp.dtype("bfloat16"))
    assert chosen == expected
    assert ("slow xla" in caplog.text) == (expected == "xla")
