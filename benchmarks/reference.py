"""Finds the reference programs and measured data, which are not part of this project."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

SHARED = Path(os.environ.get("SHARDWRIGHT_SHARED", Path(__file__).resolve().parents[2] / "shared"))


def baselines() -> ModuleType:
    """asv skips a benchmark whose setup raises NotImplementedError."""
    path = SHARED / "reference" / "baselines.py"
    if not path.exists():
        raise NotImplementedError(f"needs the reference programs in {SHARED}")
    spec = importlib.util.spec_from_file_location("baselines", path)
    module = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode = True
    spec.loader.exec_module(module)
    return module
