"""Optional dependencies, imported on first use."""

import importlib
import sys
from types import ModuleType


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say in one line which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}: "
            f'run pip install ".[{extra}]" in the tinygrad_bp folder.'
        ) from error


def is_interactive() -> bool:
    """Whether a progress bar would show in a notebook or a terminal, and not clutter a log."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
