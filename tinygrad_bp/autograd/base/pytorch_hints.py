"""Errors that tell those who come from PyTorch how NumPy, and so a Value, spells things."""

import functools
import sys
from collections.abc import Callable
from opcode import opname
from types import FrameType
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

TORCH_NAMES = {
    **{f"{name}_like": f"bp.{name}(x.shape)" for name in ("rand", "randn")},
    "randperm": "a NumPy Generator's permutation(n)",
    "multinomial": "a NumPy Generator's choice(len(p), p=p)",
    "tensor": "a plain array for data, and bp.Value(array) for a parameter",
}
METHODS = {
    "view": "x.reshape(shape)",
    "view_as": "x.reshape(other.shape)",
    "unsqueeze": "np.expand_dims(x, axis), or x[:, None]",
    "permute": "x.transpose(axes), with the same arguments",
    "t": "x.T",
    "expand": "np.broadcast_to(x, shape)",
    "expand_as": "np.broadcast_to(x, other.shape)",
    "contiguous": "x alone: reshape takes any layout",
    "chunk": "np.array_split(x, count, axis)",
    "split": "np.split(x, range(size, x.shape[axis], size), axis)",
    "unbind": "list(np.moveaxis(x, axis, 0))",
    "gather": "np.take_along_axis(x, index, axis)",
    "masked_fill": "np.where(mask, number, x)",
    "topk": "np.sort(x)[..., -k:] for the values, and np.argsort(x)[..., -k:] for the indices",
    "clamp": "x.clip(low, high)",
    "pow": "x ** power",
    "norm": "np.linalg.norm(x)",
    "clone": "x.copy()",
    "numpy": "x.data",
    "dim": "x.ndim",
    "float": "x.astype(np.float32)",
    "double": "x.astype(np.float64)",
    "long": "x.astype(int)",
    "to": "x.astype(dtype); there is no device but the CPU",
    "requires_grad_": "x.requires_grad = True",
    "retain_grad": "x.grad straight away: every Value keeps its gradient",
    "grad_fn": "x.op and x.inputs",
    **dict.fromkeys(["values", "indices"], "x.max(axis) for the values, and x.argmax(axis) for the indices"),
    **dict.fromkeys(["numel", "nelement"], "x.size"),
    **dict.fromkeys(["matmul", "mm", "bmm"], "x @ other"),
    **dict.fromkeys(["cpu", "cuda", "device"], "x alone: there is no device but the CPU"),
    **dict.fromkeys(["zero_", "fill_", "copy_"], "x.data[...] = numbers"),
    **dict.fromkeys(["add_", "sub_", "mul_"], "x.data += other, or -=, or *="),
}
KEYWORDS = {
    "dim": "NumPy calls it axis.",
    "keepdim": "NumPy calls it keepdims.",
    "unbiased": "Write ddof=1 for True, and ddof=0 for False.",
    "start_dim": "Write x.reshape(len(x), -1), or use nn.Flatten.",
}


class MissingAttribute:
    """An attribute that is not there, so `hasattr` is False. A `__getattr__` would slow down all others."""

    def __init__(self, name: str, ours: str) -> None:
        self.name, self.ours = name, ours

    def __get__(self, item: Any, owner: type) -> NoReturn:
        raise _missing(owner.__name__, self.name, self.ours)


def _missing(owner: str, name: str, ours: str) -> AttributeError:
    return AttributeError(f"{owner} has no {name}, which is PyTorch's spelling. Write {ours}.")


def module_explains(module: str, spellings: dict[str, str]) -> Callable[[str], NoReturn]:
    """The `__getattr__` with which a module answers these names with our spelling."""

    def __getattr__(name: str) -> NoReturn:
        if name in spellings:
            raise _missing(module, name, spellings[name])
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return __getattr__


def explains(spellings: dict[str, str]) -> Callable[[T], T]:
    """Have a class answer these names with our spelling, without listing them."""

    def decorate(cls: Any) -> Any:
        def __dir__(self: Any) -> list[str]:
            return [name for name in object.__dir__(self) if name not in spellings or hasattr(self, name)]

        for name, ours in spellings.items():
            setattr(cls, name, MissingAttribute(name, ours))
        cls.__dir__ = __dir__
        return cls

    return decorate


def is_about_to_call(frame: FrameType) -> bool:
    """Whether a frame is looking up an attribute as a method, as in `x.size(0)`.

    An int that explained itself when called would be a subclass, by which NumPy would widen float32.
    """
    code, at = frame.f_code.co_code, frame.f_lasti
    if sys.version_info >= (3, 12):
        return opname[code[at]] == "LOAD_ATTR" and code[at + 1] % 2 == 1
    return opname[code[at]] == "LOAD_METHOD"


def refuse_keywords(function: str, keywords: dict[str, Any]) -> None:
    for keyword in keywords:
        if keyword in KEYWORDS:
            raise TypeError(f"{function} has no {keyword}=, which is PyTorch's spelling. {KEYWORDS[keyword]}")


def explains_keywords(function: T) -> T:
    """Have a function answer PyTorch's keywords with ours."""
    call: Any = function
    name = call.__qualname__.removesuffix(".__init__").rpartition(".")[2]

    @functools.wraps(call)
    def checking(*args: Any, **kwargs: Any) -> Any:
        refuse_keywords(name, kwargs)
        return call(*args, **kwargs)

    return checking  # type: ignore[return-value]
