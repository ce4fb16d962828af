"""An upgrade of JAX should have only one file to break in each package."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PRIVATE = re.compile(r"jax\._src|jaxlib\.mlir|jax\.interpreters|triton_lib|_check_canonical")


@pytest.mark.parametrize("package", ["jaxmind", "pallas_kernels"])
def test_private_apis_are_used_in_one_file(package):
    files = (ROOT / package).rglob("*.py")
    assert [path.name for path in files if PRIVATE.search(path.read_text())] == ["jax_internals.py"]
