"""An Outline as DOT: a card for each box, a frame for each module call, the chain rule on edges."""

import os
import re
import textwrap
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from ...autograd import Value
from ...autograd.base.mode import Scope
from ...autograd.base.types import Operand
from ..common import text
from ..common.graph_info import ChainStep
from ..common.nodes import Edge
from ..diagnose.findings import Finding
from .outline import Outline
from .render import BLUE, FONT, GREY, INK, RED, Drawing, cell, numbers, span, table
from .row_layout import RowLayout
from .shades import INKS, SHADES, ShadeScale

LINE = "#8793a1"
LOOKS = {
    "variable": {"style": "filled", "color": INK, "fillcolor": "white", "penwidth": "1.2"},
    "parameter": {"style": "filled", "color": "#b7861b", "fillcolor": "#fff7df", "penwidth": "2.2"},
    "fixed": {"style": "filled,dashed", "color": LINE, "fillcolor": "#f6f7f8", "penwidth": "1"},
    "op": {"style": "filled,rounded", "color": LINE, "fillcolor": "white", "penwidth": "1.2"},
    "module": {
        "shape": "box3d",
        "style": "filled",
        "color": GREY,
        "fillcolor": "#f3f5f8",
        "margin": "0.1,0.09",
    },
}

LINE_LENGTH, NARROW_LINE_LENGTH = 46, 30
MAX_CURVED_CROSSINGS = 1500  # With more, curving the edges would take Graphviz minutes.


class Arrow(NamedTuple):
    """An edge into a box, by the ids that it and the card that it comes from have in the drawing."""

    id: str
    tail: str
    edge: Edge


class GraphPicture:
    """Builds `drawing`, and keeps the `ids` of the boxes and the `arrows` into each."""

    def __init__(
        self,
        outline: Outline,
        non_finite: list[Finding],
        gradients: bool,
        chain_rule: bool,
        rankdir: str,
        wrap: bool,
        shades: ShadeScale,
    ) -> None:
        self.outline, self.info = outline, outline.info
        self.wants_gradients, self.chain_rule = gradients, chain_rule
        self.rankdir, self.non_finite, self.shades = rankdir, non_finite, shades
        self._sideways = rankdir in ("LR", "RL")
        self.gradients = self.info.gradients if gradients and self.info.has_seed else {}
        self.origins = {outline.box(finding.node): finding for finding in reversed(non_finite)}
        self.ids = {box: f"n{i}" for i, box in enumerate(outline.boxes)}
        self.arrows: dict[Value, list[Arrow]] = defaultdict(list)
        self._rows = RowLayout(outline, wrap=wrap)
        self.values_are_finite = all(finding.phase == "backward" for finding in non_finite)
        self._roles: set[str] = set()  # what the legend must explain
        self._frames: dict[int, dict[int, Scope]] = defaultdict(dict)
        self._cards: dict[int, list[tuple[str, str, dict[str, str]]]] = defaultdict(list)

        self.drawing = Drawing(
            graph_attr={
                "rankdir": rankdir,
                "fontname": FONT,
                "nodesep": "0.2",
                "ranksep": "0.2",
                "pad": "0.2",
            },
            node_attr={"shape": "box", "fontname": FONT, "margin": "0.08,0.05", "width": "0", "height": "0"},
            edge_attr={"fontname": FONT, "color": LINE, "arrowsize": "0.7", "penwidth": "1.1"},
        )
        self._hidden_uses = Counter(
            outline.source(edge) for in_edges in outline.in_edges.values() for edge in in_edges
        ) - Counter(source for box in outline.boxes for source in outline.sources(box))
        for box in outline.boxes:
            self._add_card(box)
        edges = [edge for box in outline.boxes for edge in self._edges_into(box)]
        self._add_frame(self.drawing, id(None), "cluster", 0)
        for tail, head, attributes in edges:
            self.drawing.edge(tail, head, **attributes)
        for turning, _ in sorted(self._rows.turns, key=lambda turn: turn[0].serial):
            for box in self._rows.beside(turning):  # These go above it, out of the way of the turn.
                self.drawing.edge(self.ids[box], self.ids[turning], style="invis", minlen="0")
        if len(self._rows.starts) > 1:  # Room for the arrows from row to row, and along bare rows.
            self.drawing.attr(nodesep="0.4", ranksep="0.4" if self._rows.bare else "0.2")
        if self._rows.crossings > MAX_CURVED_CROSSINGS:
            self.drawing.attr(splines="line", nslimit="1", mclimit="0.1")
        self.drawing.attr(label=f"<{self._legend()}>", labelloc="b", tooltip=" ")

    @property
    def left_out(self) -> str:
        """What a summary says of itself."""
        if not self.outline.summarised:
            return ""
        shown, total = len(self.outline.boxes), self.outline.total
        return f"Showing {shown:,} of {total:,} nodes; {total - shown:,} left out. Raise max_nodes for more."

    def chain_steps(self, node: Value) -> dict[int, ChainStep]:
        return self.info.chain_steps(node) if self.gradients else {}

    def with_outline(self, outline: Outline) -> "GraphPicture":
        """A picture of another outline, with the same settings and shades."""
        return GraphPicture(
            outline, self.non_finite, self.wants_gradients, self.chain_rule, self.rankdir, False, self.shades
        )

    def heading(self, box: Value) -> tuple[str, str]:
        """A box's name, and what it computes."""
        fold = self.outline.folded.get(box)
        if fold is None:
            return self.info.name(box), "" if box in self.outline.given else self.info.formula(box)
        if fold.formula:
            return fold.title, fold.formula
        ops = text.count(sum(bool(node.inputs) for node in fold.members), "op")
        return fold.title, f"{self.info.name(box)}, from {ops}"

    def _fold_lines(self, box: Value) -> list[str]:
        """What a fold holds, and the name of its result if the formula on another card uses that."""
        fold, name = self.outline.folded[box], self.info.name(box)
        users = [self.outline.box(user) for user, _ in self.info.uses.get(box, ())]
        is_quoted = f"{name}:" not in fold.title and any(self.role(user) == "op" for user in users)
        lines = [fold.note] if fold.note else []
        if weights := [x for x in fold.weights if x.requires_grad]:
            is_first_use = any(self.outline.box(x) is box for x in weights)
            size = text.count(sum(x.size for x in weights), "parameter")
            lines.append(size if is_first_use else f"the same {size}")
        if is_quoted:
            lines.append(f"gives {text.shortened(name)}")
        return lines

    def role(self, box: Value) -> str:
        fold = self.outline.folded.get(box)
        return "module" if fold and not fold.formula else self.info.role(box)

    def _place(self, name: str, frames: list[Scope], rows: list[str], role: str, **look: str) -> None:
        """Put a card in the frames of these module calls, unless the drawing is wrapped into rows."""
        frame = id(None)
        if len(self._rows.starts) == 1:
            for call in frames:
                self._frames[frame][id(call)] = call
                frame = id(call)
        self._roles.add(role)
        self._cards[frame].append((name, f"<{table(*rows)}>", LOOKS.get(role, {}) | look))

    def _add_frame(self, graph: Drawing, frame: int, name: str, level: int) -> None:
        for card, label, look in self._cards[frame]:
            graph.node(card, label, id=card, tooltip=" ", **look)
        for n, (inner, call) in enumerate(self._frames[frame].items()):
            with graph.subgraph(name=f"{name}_{n}") as cluster:
                title = span(text.shortened(self.info.title(call[0])), GREY, 11, bold=True)
                cluster.attr(label=f"<{title}>", labelloc="t", labeljust="l", margin="9", tooltip=" ")
                cluster.attr(
                    style="filled,rounded", color="#d3d9e0", fillcolor=("#f9fafb", "#eff2f5")[level % 2]
                )
                self._add_frame(cluster, inner, f"{name}_{n}", level + 1)

    def _add_card(self, box: Value) -> None:
        (name, formula), key = self.heading(box), self.ids[box]
        finding, look = self.origins.get(box), {}
        width = NARROW_LINE_LENGTH if self.outline.folded else LINE_LENGTH
        lines = self._fold_lines(box) if self.role(box) == "module" else textwrap.wrap(formula, width)
        rows = self._head_and_value(name, lines, self.info.value(box), key)
        if box in self.gradients:
            fill, ink = self.shades.colours(self.gradients[box])
            words = numbers(self.gradients[box], "grad", ink)
            rows.append(cell(words, bgcolor=fill, cellpadding=2, **_marked(f"{key}-grad", "gradient")))
            if (other := self.info.other_grad(box)) is not None:
                rows.append(
                    cell(numbers(other, ".grad holds", GREY, size=10), **_marked(f"{key}-held", ".grad"))
                )
                self._roles.add(".grad")
        if hidden := self._hidden_uses[box]:
            rows.append(cell(span(f"{text.count(hidden, 'use')} not shown", GREY, 10)))
        if finding:
            what = "NaN" if finding.kind == "nan" else "inf"
            if finding.phase == "backward":
                what += " gradient"
            banner = span(f"{what} begins here", "white", 11, bold=True)
            rows.insert(0, cell(banner, bgcolor=RED, cellpadding=3, **_marked(f"{key}-fault", "fault")))
            line = span(f"{os.path.basename(finding.file)}:{finding.line}", RED, 10)
            rows.append(cell(line, **_marked(f"{key}-line", "source")))
            look = {"color": RED, "penwidth": "3"}
        self._place(key, self.outline.module_calls(box), rows, self.role(box), **look)

    def _head_and_value(self, name: str, lines: list[str], value: Operand, key: str) -> list[str]:
        name, shape = text.shortened(name), str(np.shape(value)) if np.ndim(value) else ""
        if shape and len(name + shape) > 22:  # Side by side, they would widen the card.
            shape, lines = "", [shape, *lines]
        size = span(f"  {shape}", GREY, 11) if shape else ""
        rows = [cell(span(name, size=13, bold=True) + size)] if name else []
        rows += [cell(span(line, GREY, 11)) for line in lines]
        alarming = self.non_finite and not np.isfinite(value).all()
        words = numbers(value, "", RED if alarming else INK, bold=bool(alarming))
        return [*rows, cell(words, **_marked(f"{key}-value", "value"))]

    def _edges_into(self, box: Value) -> list[tuple[str, str, dict[str, str]]]:
        outline, head = self.outline, self.ids[box]
        edges = []
        for n, (node, argnum) in enumerate(outline.shown_in_edges[box]):
            x, source, key, look = node.inputs[argnum], outline.source((node, argnum)), f"{head}-in{n}", {}
            if source is not None:
                tail = self.ids[source]
                look = {"weight": "4"} if x.inputs else {}  # Keeps the main line straight.
            elif self._rows.bare and np.size(x) == 1:
                continue  # The card's formula has the number.
            else:
                tail, name = f"{head}c{n}", outline.constant_name((node, argnum))
                value = self.info.value(x) if isinstance(x, Value) else x
                rows = self._head_and_value(name if np.ndim(x) or name == "target" else "", [], value, tail)
                frames = outline.module_calls(box)
                if name == "data":  # It is no part of its layer, but is best kept near it.
                    frames = frames[:-1]
                self._place(tail, frames, rows, "fixed")
            step = self.chain_steps(node).get(argnum)
            if step and self.chain_rule and not self._rows.bare and box not in outline.folded and x is source:
                is_turn = (source, box) in self._rows.turns
                look["label"] = f"<{self._edge_label(node.inputs[argnum], step, is_turn)}>"
            if self.non_finite and not all(np.isfinite(x).all() for x in self._carried(box, (node, argnum))):
                look |= {"color": RED, "penwidth": "1.8"}
            edges.append(self._directed(source, box, tail, look | {"id": key, "tooltip": " "}))
            self.arrows[box].append(Arrow(key, tail, (node, argnum)))
        hidden = len(outline.in_edges[box]) - len(outline.shown_in_edges[box])
        for (start, end), length in outline.jumps.items():
            if end is box:
                label = span(f"{text.count(length, 'step')} left out", RED, 11, bold=True)
                edges.append(
                    (self.ids[start], head, {"label": f"<{label}>", "style": "dashed", "color": RED})
                )
                hidden -= 1
        if hidden > 0:
            rows = [cell(span(f"… {text.count(hidden, 'input')}", GREY, 11))]
            self._place(f"{head}more", outline.module_calls(box), rows, "gap", shape="plain")
            edges.append((f"{head}more", head, {"style": "dotted"}))
        return edges

    def _carried(self, box: Value, edge: Edge) -> list[Operand]:
        """The values along an arrow, or the gradients if the fault is theirs. It may stand for many edges."""
        outline, edges = self.outline, [edge]
        source = outline.source(edge)
        if source is not None and (source in outline.folded or box in outline.folded):
            edges = [other for other in outline.edges(box) if outline.source(other) is source]
        if not self.values_are_finite:
            return [node.saved[argnum + 1] for node, argnum in edges]
        return [step.contribution for node, argnum in edges if (step := self.chain_steps(node).get(argnum))]

    def _directed(
        self, source: Value | None, box: Value, tail: str, look: dict[str, str]
    ) -> tuple[str, str, dict[str, str]]:
        """An edge as Graphviz must be told it, for the rows to run to and fro."""
        head, row = self.ids[box], self._rows.row[box]
        if (source, box) in self._rows.turns:
            return tail, head, look | {"minlen": "0", "weight": "1"}
        if source is not None and self._rows.row[source] != row:
            if self._rows.column[source] + 1 in self._rows.starts:  # It must not get in the way of the turn.
                return tail, head, look | {"constraint": "false"}
            look |= {"minlen": "0", "weight": "0"}  # Graphviz would let one with no constraint cross others.
            is_leftwards = self._rows.place(box) < self._rows.place(source)
            return (head, tail, look | {"dir": "back"}) if is_leftwards else (tail, head, look)
        return (head, tail, look | {"dir": "back"}) if row % 2 else (tail, head, look)

    def _edge_label(self, x: Value, step: ChainStep, over_the_line: bool) -> str:
        lines = step.formula if step.slope is None else [str(step)]
        if self._sideways and lines and len(lines[0]) > 16:  # Long lines would stretch the whole drawing.
            lines = [*re.split("(?<=^grad ×) " if step.slope is None else " (?=[×=])", lines[0]), *lines[1:]]
        lines = [part for line in lines for part in textwrap.wrap(line, LINE_LENGTH)]
        rows = [span(f" {line} ", BLUE, 11) for line in lines]
        if step.slope is None and len(self.info.uses[x]) > 1:  # With one use, the card shows these numbers.
            rows.append(numbers(step.contribution, "=", BLUE, size=11))
        self._roles.add("step")
        if over_the_line:
            return table(*(cell(row, bgcolor="white") for row in rows), padding=0)
        return table(cell("", height=8), *map(cell, rows), cell("", height=3), padding=0)

    def _legend(self) -> str:
        def note(words: str, colour: str = GREY, **attributes: object) -> str:
            return cell(span(words, colour, 10), **attributes)

        keys = []
        for role, look in LOOKS.items():
            if role in self._roles and role != "module":
                box = {
                    "border": round(float(look["penwidth"])),
                    "color": look["color"],
                    "bgcolor": look["fillcolor"],
                }
                if style := look["style"].partition(",")[2]:  # A table cell has no style "filled".
                    box["style"] = style
                keys.append(cell(span(f" {role} ", INK, 10), **box))
        lines, root = [], text.shortened(self.info.name(self.info.root))
        if self.gradients:
            keys.append(note("     gradient size, from"))
            for level, (fill, ink) in enumerate(zip(SHADES, INKS)):
                bound = text.number(self.shades.start(level))
                keys.append(note(bound, ink, bgcolor=fill, width=34))
        elif self.wants_gradients and not self.info.has_seed:
            lines.append(
                note(f"{root} is not one number. To see gradients, draw a loss, or run backward(seed).")
            )
        if "step" in self._roles:
            lines.append(note("Edges, read backwards: incoming gradient × local slope = contribution", BLUE))
        if ".grad" in self._roles:
            lines.append(note("grad is for this graph alone; .grad also holds what other passes left there."))
        if self.left_out:
            lines.insert(0, cell(span(self.left_out, size=13, bold=True)))
        return table(
            cell("", height=8), cell(table("".join(keys or [cell("")]), spacing=3, padding=3)), *lines
        )


def _marked(name: str, title: str) -> dict[str, str]:
    """Attributes by which the page finds a cell. Graphviz 2 drops the id of one with no target."""
    return {"id": name, "title": title, "target": "_self"}
