"""`BPRegressor` and `BPClassifier`: a good model from a table as it comes, in scikit-learn's form.

`estimators.py` reads the table (`tables.py`, `samples.py`), picks some kinds of model (`kinds.py`),
and trains and blends them (`stacking.py`). The estimators are imported on first use, so that a saved
`model_`, which is made of `modules.py` and `averaging.py`, loads without scikit-learn.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ..extras import require

if TYPE_CHECKING:
    from .estimators import BPClassifier, BPRegressor

__all__ = ["BPClassifier", "BPRegressor"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("sklearn", "sklearn", __name__)
    return getattr(importlib.import_module(".estimators", __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
