"""How the numbers, operations and names in an equation are written, as text (valid Python) and as LaTeX."""

import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from ..autograd import Op, ops
from ..functions import elementwise
from .program import COMPARISONS

# How tightly an expression binds. In a template, "#0:2" is the first operand, in brackets if it is below 2.
TEST, SUM, PRODUCT, POWER, ATOM = range(5)
Formula = tuple[str, int]  # its text, and how tightly that binds

_CALLS = (ops.exp, ops.log, ops.log1p, ops.sin, ops.cos, ops.tanh, ops.sigmoid, ops.relu, ops.softplus)
_TESTS = {"<": "<", "<=": r"\le", ">": ">", ">=": r"\ge", "==": "=", "!=": r"\ne"}

# op: (binding, text, LaTeX). "#*" is all the operands, with commas.
TEMPLATES: dict[Op, tuple[int, str, str]] = {
    ops.add: (SUM, "#0:1 + #1:2", "#0:1 + #1:2"),
    ops.subtract: (SUM, "#0:1 - #1:2", "#0:1 - #1:2"),
    ops.multiply: (PRODUCT, "#0:2*#1:3", r"#0:2 \cdot #1:3"),
    ops.divide: (PRODUCT, "#0:2 / #1:3", r"\frac{#0:0}{#1:0}"),
    ops.power: (POWER, "#0:4**#1:4", "{#0:4}^{#1:0}"),
    ops.negative: (PRODUCT, "-#0:3", "-#0:3"),
    ops.sqrt: (ATOM, "sqrt(#*)", r"\sqrt{#*}"),
    elementwise.arctan: (ATOM, "atan(#*)", r"\arctan(#*)"),
    ops.absolute: (ATOM, "abs(#*)", r"\left|#*\right|"),
    ops.maximum: (ATOM, "max(#*)", r"\max(#*)"),
    ops.minimum: (ATOM, "min(#*)", r"\min(#*)"),
    ops.where: (
        ATOM,
        "(#1:1 if #0:0 else #2:1)",
        r"\begin{cases} #1:0 & \text{if } #0:0 \\ #2:0 & \text{otherwise} \end{cases}",
    ),
    ops.logical_and: (TEST, "#0:1 and #1:1", r"#0:1 \land #1:1"),
    ops.logical_or: (TEST, "#0:1 or #1:1", r"#0:1 \lor #1:1"),
    **{
        op: (ATOM, f"{op.name}(#*)", rf"\operatorname{{{op.name}}}(#*)")
        for op in (*_CALLS, ops.sign, ops.floor, ops.isnan)
    },
    **{op: (TEST, f"#0:1 {op.name} #1:1", f"#0:1 {_TESTS[op.name]} #1:1") for op in COMPARISONS},
}
_RESERVED = {"inf", "nan", *keyword.kwlist, *(text.partition("(")[0] for _, text, _ in TEMPLATES.values())}
_ESCAPES = {c: "\\" + c for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def as_names(names: str | Iterable[object] | None) -> list[str]:
    """What was given as `inputs=` or `outputs=`: nothing, one name, or several."""
    if names is None:
        return []
    return [names] if isinstance(names, str) else [str(name) for name in names]


def check_counts(inputs: list[str], outputs: list[str], width: int, results: int) -> None:
    for what, names, n in (("inputs", inputs, width), ("outputs", outputs, results)):
        if names and len(names) != n:
            raise ValueError(
                f"{what}= has {len(names)} names, but the model has {n}. Give one name for each."
            )


def check_distinct(names: list[str]) -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise ValueError(f"The name {name!r} is given {times} times. Give each column its own name.")


class Latex(str):
    """LaTeX source, which Jupyter shows typeset."""

    def _repr_latex_(self) -> str:
        return str(self)


class Notation:
    """Writes numbers, operations and names, and keeps the names apart."""

    def __init__(self, latex: bool) -> None:
        self.latex = latex
        self.taken = set(_RESERVED)
        self.legend: list[str] = []

    def number(self, number: float) -> Formula:
        text = repr(float(number)).removesuffix(".0")
        if self.latex:
            text = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text).replace("inf", r"\infty")
        return text, PRODUCT if text[0] == "-" or " " in text else ATOM

    def operation(self, op: Op, operands: Sequence[Formula]) -> Formula:
        def operand(i: int, least: int) -> str:
            text, binding = operands[i]
            return f"({text})" if binding < least else text

        def fill(slot: re.Match[str]) -> str:
            return operand(int(slot[1]), int(slot[2])) if slot[1] else ", ".join(text for text, _ in operands)

        if op is ops.add:
            rest = (operand(i, PRODUCT) for i in range(1, len(operands)))
            return operand(0, SUM) + "".join(f" - {t[1:]}" if t[0] == "-" else f" + {t}" for t in rest), SUM
        binding, text, latex = TEMPLATES[op]
        return re.sub(r"#(?:(\d):(\d)|\*)", fill, latex if self.latex else text), binding

    def given(self, names: Sequence[str]) -> list[str]:
        """The user's names. In text, one that Python could not read is respelled, and noted in the legend."""
        as_typed = {name for name in names if name.isidentifier() and self._claim(name)}
        if self.latex:
            return [self._typeset(name) for name in names]
        return [name if name in as_typed else self._respelled(name) for name in names]

    def series(self, letter: str, alone: bool = False) -> Iterator[str]:
        """u1, u2, ..., or just u if `alone`. If the user has such a name, the letter is doubled."""
        while any(re.fullmatch(letter + r"\d*", name) for name in self.taken):
            letter += letter[0]
        for i in count(1):
            subscript = f"_{{{i}}}" if self.latex else str(i)
            yield letter if alone else letter + subscript

    def page(self, equations: Sequence[tuple[str, str]]) -> str:
        if not self.latex:
            return "\n".join(self.legend + [f"{name} = {text}" for name, text in equations])
        lines = " \\\\\n".join(f"{name} &= {text}" for name, text in equations)
        return Latex(f"\\begin{{align*}}\n{lines}\n\\end{{align*}}")

    def _claim(self, name: str) -> bool:
        name = unicodedata.normalize("NFKC", name)  # as Python compares names
        free = name not in self.taken
        self.taken.add(name)
        return free

    def _typeset(self, name: str) -> str:
        if maths := re.fullmatch(r"\$([^$]+)\$", name):
            self._claim(re.sub(r"[\s_{}]", "", maths[1]))  # So that "$u_1$" is not also a unit.
            return maths[1]
        return r"\text{" + "".join(_ESCAPES.get(c, c) for c in " ".join(name.split())) + "}"

    def _respelled(self, name: str) -> str:
        letters = (c if f"x{c}".isidentifier() else " " for c in unicodedata.normalize("NFKC", name))
        new = "_".join("".join(letters).split())
        new = new if new.isidentifier() else f"x{new}"
        while not self._claim(new):
            new += "_"
        self.legend.append(f"# {new} is {name!r}")
        return new
