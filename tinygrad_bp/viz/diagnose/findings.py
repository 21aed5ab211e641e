"""What `diagnose` reports."""

import linecache
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...autograd import Value
from ..common import text
from ..common.graph_info import GraphInfo

LISTED = 10


@dataclass(frozen=True)
class Finding:
    """One problem in a graph. Print it, or read its fields."""

    kind: str
    """A short name for the sort of problem, such as "nan", "saturated" or "broadcast"."""
    summary: str
    cause: str
    remedy: str
    node: Value = field(repr=False, compare=False)
    name: str
    """The node's name, as in drawings."""
    op: str | None
    """The op that made the node; None for an input or a parameter."""
    file: str
    line: int
    phase: str = "backward"
    """The pass in which the problem arises: "forward" or "backward"."""
    index: tuple[int, ...] | None = None
    """The first element that is NaN or infinite."""
    operands: tuple[Any, ...] = field(default=(), compare=False)
    """What the op was given: that element's operands, or whole arrays if it mixes elements."""

    @classmethod
    def at(cls, info: GraphInfo, node: Value, *words: str, **details: Any) -> "Finding":
        kind, summary, cause, remedy = words
        op = node.op.name if node.op else None
        file, line = node.source
        return cls(kind, summary, cause, remedy, node, info.name(node), op, file, line, **details)

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return text.printable(
            f"{self.summary}\n  at     {self.file}:{self.line}\n"
            + f"         {code}\n" * bool(code)
            + f"  cause  {self.cause}\n  fix    {self.remedy}"
        )


class Report(list[Finding]):
    """A list of findings that prints as text. It is empty, and so false, for a healthy graph."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        super().__init__(findings)
        self.checked: list[str] = []
        self.skipped: dict[str, str] = {}  # what was not checked, and why or what it takes

    def check(self, what: str, findings: Iterable[Finding], unless: str = "") -> None:
        """Add what one check finds, or else the reason why it does not apply."""
        if unless:
            self.skipped[what] = unless
        else:
            self.checked.append(what)
            self.extend(findings)

    def __repr__(self) -> str:
        if not self:
            lines = ["No problems found. Checked for:", *(f"  {what}" for what in self.checked)]
            lines += ["Not checked:"] * bool(self.skipped)
            return "\n".join(lines + [f"  {what} ({why})" for what, why in self.skipped.items()])
        more = [f"… and {len(self) - LISTED:,} more findings."] * (len(self) > LISTED)
        return text.printable("\n\n".join([*map(str, self[:LISTED]), *more]))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # IPython would otherwise show it as a plain list.
