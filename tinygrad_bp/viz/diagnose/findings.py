"""What a check of `diagnose` is given (a `Diagnosis`), and what it gives back (each `Finding`)."""

import linecache
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ...autograd import Value
from ...autograd.base.call_sites import format_line
from ...autograd.base.types import Operand
from ...autograd.internals.grad_record import GradRecord
from ...autograd.internals.storage import array_of, record_of
from ...nn import Module
from ...optim.optimizer import Optimizer
from ..common import text
from ..common.graph_info import GraphInfo
from ..common.network_info import NetworkInfo

MAX_LISTED = 10  # findings in a printed report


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
    """For a NaN or an infinity, the pass in which it arises: "forward" or "backward". Otherwise unused."""
    index: tuple[int, ...] | None = None
    """The first element that is NaN or infinite."""
    operands: tuple[Operand, ...] = field(default=(), compare=False)
    """What the op was given: that element's operands, or whole arrays if it mixes elements."""

    @classmethod
    def at(
        cls, info: GraphInfo, node: Value, kind: str, summary: str, cause: str, remedy: str, **details: Any
    ) -> "Finding":
        """A finding about `node`, which gives it its name, op and source line."""
        op = node.op.name if node.op else None
        file, line = node.source
        return cls(kind, summary, cause, remedy, node, info.name(node), op, file, line, **details)

    def __str__(self) -> str:
        lines = [self.summary, f"  at     {format_line(self.file, self.line)}"]
        if code := linecache.getline(self.file, self.line).strip():
            lines.append(f"         {code}")
        lines += [f"  cause  {self.cause}", f"  fix    {self.remedy}"]
        return text.printable("\n".join(lines))


class Report(list[Finding]):
    """A list of findings that prints as text. It is empty, and so false, if nothing was found."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        super().__init__(findings)
        self.checked: list[str] = []
        self.skipped: dict[str, str] = {}  # what was not checked, and why or what it takes

    def __repr__(self) -> str:
        if not self:
            lines = [f"No problems found. The report's .checked lists the {len(self.checked)} checks."]
            if self.skipped:
                reasons = "; ".join(dict.fromkeys(self.skipped.values()))
                lines.append(f"Its .skipped lists {len(self.skipped)} more: {reasons}.")
            return "\n".join(lines)
        paragraphs = [str(finding) for finding in self[:MAX_LISTED]]
        if len(self) > MAX_LISTED:
            paragraphs.append(f"… and {len(self) - MAX_LISTED:,} more findings.")
        return text.printable("\n\n".join(paragraphs))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # IPython would otherwise show it as a plain list.


class Diagnosis(NetworkInfo):
    """One call of `diagnose`: the graph read as a network, and the optimiser."""

    def __init__(self, root: Value, model: Module | None, optimizer: Optimizer | None) -> None:
        super().__init__(root, "diagnose", model)
        self.optimizer = optimizer

    @cached_property
    def trained(self) -> list[Value]:
        """The leaves that get a gradient and are meant to train: the optimiser's, a Module's, or else all."""
        if self.optimizer is not None:
            return [p for p in self.optimizer.params if p in self.gradients]
        leaves = [x for x in self.nodes if not x.inputs and x.requires_grad]
        return [x for x in leaves if id(x) in self.module_paths] or leaves

    @cached_property
    def records(self) -> dict[Value, GradRecord]:
        """What has become of the gradients of the `trained` leaves in earlier steps."""
        return {p: record_of(p) for p in self.trained}

    def was_stepped(self, leaf: Value) -> bool:
        """Whether a leaf has changed since this graph was recorded."""
        return not np.array_equal(self.value(leaf), array_of(leaf), equal_nan=True)

    @property
    def was_updated(self) -> bool:
        """Whether training has ever changed the weights."""
        return any(record.was_updated for record in self.records.values())

    def skip_without_gradients(self) -> None:
        if not self.gradients:
            raise SkipCheck("the result has no gradients")

    def skip_if_trained(self) -> None:
        """For rules of thumb about how training starts. A network that has learned may break them all."""
        self.skip_without_gradients()
        if self.has_learned:
            raise SkipCheck("the outputs already follow the targets")


class SkipCheck(Exception):
    """Raised by a check that does not apply. The report gives the message as the reason."""
