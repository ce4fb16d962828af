"""Optional dependencies."""

from importlib.util import find_spec


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise ValueError(f"{purpose} needs {module}: pip install 'jaxmind[{extra}]'")
