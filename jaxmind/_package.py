"""Facts about the installed package."""

import os
import time
from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel holds configs/ inside the package, and a checkout beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"

# Recorded at import, to detect later that the package's files or the environment have changed, and
# so may no longer match the running code.
IMPORTED_AT, IMPORTED_FROM = time.time(), PACKAGE.stat().st_ino
XLA_FLAGS_AT_IMPORT = os.environ.get("XLA_FLAGS")
