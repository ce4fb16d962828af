"""Facts about the installed package."""

import os
import time
from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel holds configs/ inside the package, and a checkout beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"

# If these no longer fit, then the files or the environment may not describe what is running.
IMPORTED_AT, IMPORTED_FROM = time.time(), PACKAGE.stat().st_ino
XLA_FLAGS_AT_IMPORT = os.environ.get("XLA_FLAGS")
