"""How large a model may be. A short file must not stand for a model that takes for ever to walk."""

from typing import Any

from .. import nn
from ..autograd import Value

MAX_PARTS, MAX_DEPTH = 100_000, 100


def check_size(count: int, name: str, what: str) -> None:
    if count > MAX_PARTS or name.count(".") >= MAX_DEPTH:
        raise ValueError(
            f"{what} is too large: the limits are {MAX_PARTS:,} layers and Values, nested {MAX_DEPTH} deep."
        )


def parts_of(model: nn.Module, what: str) -> dict[str, Any]:
    """A model's Modules and Values under their `state_dict` names, if they are within the limits."""
    parts: dict[str, Any] = {"": model}
    for name, item in model._walk():
        if isinstance(item, Value) and item.op is not None:
            continue  # such as a remembered activation
        if name in parts:
            raise ValueError(f"{what} has two parts that are both named {name!r}. Rename one.")
        parts[name] = item
        check_size(len(parts), name, what)
    return parts


def inside(prefix: str, key: Any) -> str:
    return f"{prefix}.{key}" if prefix else str(key)
