"""Facts about the installed package."""

import time
from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds configs/ inside the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
IMPORTED_AT = time.time()  # Source that has changed since then may not be what is running.
