"""A graph as DOT: a card for each Value, a frame for each module call, the chain rule on the edges."""

import math
import os
import re
import textwrap
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from ..autograd import Value
from . import text
from .findings import Finding
from .outline import Outline
from .render import BLUE, FONT, GREY, INK, RED, Drawing, cell, numbers, span, table
from .survey import Link

# One hue from light to dark, so that the order survives colour blindness and grey printing.
SHADES = ("#e8f1fa", "#c3dbf1", "#8dbce4", "#3f7fbf", "#174a85")
NO_SHADE, ALARM, LINE = "#eef0f2", "#fde3d3", "#8793a1"
LOOKS = {
    "variable": {"style": "filled", "color": INK, "fillcolor": "white", "penwidth": "1.2"},
    "parameter": {"style": "filled", "color": "#b7861b", "fillcolor": "#fff7df", "penwidth": "2.2"},
    "fixed": {"style": "filled,dashed", "color": LINE, "fillcolor": "#f6f7f8", "penwidth": "1"},
    "op": {"style": "filled,rounded", "color": LINE, "fillcolor": "white", "penwidth": "1.2"},
    "module": {"shape": "box3d", "style": "filled", "color": GREY, "fillcolor": "#f3f5f8", "penwidth": "1.2"},
}

LINE_LENGTH = 46
CROSSINGS = 1500  # With more, Graphviz takes minutes to curve the edges, so they are drawn straight.


def _columns_crossed(edges: list[tuple[str, str, Any]]) -> int:
    """Roughly how many columns the edges must pass through. A leaf sits beside its first use."""
    column: dict[str, int] = {}
    for tail, head, _ in edges:
        column[head] = max(column.get(head, 0), column.get(tail, 0) + 1)
    return sum(abs(column[head] - 1 - column.setdefault(tail, column[head] - 1)) for tail, head, _ in edges)


class GraphPicture:
    """Builds `drawing`, and keeps in `edges` the ids of the edges into each box."""

    def __init__(
        self, outline: Outline, faults: list[Finding], gradients: bool, chain_rule: bool, rankdir: str
    ) -> None:
        self.outline, self.survey = outline, outline.survey
        self.wants_gradients, self.chain_rule = gradients, chain_rule
        self._sideways = rankdir in ("LR", "RL")
        self.gradients = self.survey.gradients if gradients and self.survey.seeded else {}
        self.faults = {outline.box(fault.node): fault for fault in reversed(faults)}
        self.inlets = {box: outline.shown_inlets(box) for box in outline.boxes}
        self.edges: dict[Value, list[str]] = defaultdict(list)
        self._values_are_finite = all(fault.phase == "backward" for fault in faults)
        self._roles: set[str] = set()
        self._frames: dict[int, dict[int, Any]] = defaultdict(dict)
        self._cards: dict[int, list[tuple[str, str, dict[str, str]]]] = defaultdict(list)

        sizes = [text.magnitude(self.gradients[box]) for box in outline.boxes if box in self.gradients]
        decades = [math.floor(math.log10(size)) for size in sizes if 0 < size < math.inf] or [0]
        self._step = math.ceil((max(decades) - min(decades) + 1) / len(SHADES))
        spare = len(SHADES) * self._step - (max(decades) - min(decades) + 1)
        self._lowest = min(decades) - spare // 2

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
        inputs = [node.inputs[slot] for inlets in self.inlets.values() for node, slot in inlets]
        self._uses_shown = Counter(x for x in inputs if isinstance(x, Value))
        for box in outline.boxes:
            self._add_card(box)
        edges = [edge for box in outline.boxes for edge in self._edges_into(box)]
        self._add_frame(self.drawing, id(None), "cluster", 0)
        for tail, head, attributes in edges:
            self.drawing.edge(tail, head, **attributes)
        if _columns_crossed(edges) > CROSSINGS:
            self.drawing.attr(splines="line", nslimit="1", mclimit="0.1")
        self.drawing.attr(label=f"<{self._legend()}>", labelloc="b", tooltip=" ")

    def links(self, node: Value) -> dict[int, Link]:
        return self.survey.links(node) if self.gradients else {}

    def heading(self, box: Value) -> tuple[str, str]:
        """A box's name, and what it computes."""
        members = self.outline.folded.get(box)
        if members is None:
            return self.survey.name(box), self.survey.formula(box)
        weights = sum(node.size for node in members if self.survey.role(node) == "parameter")
        ops = text.count(sum(bool(node.inputs) for node in members), "op")
        module = self.outline.calls(box)[self.outline.depth or 0][0]
        held = f", {text.count(weights, 'parameter')}" * bool(weights)
        return self.survey.title(module), f"{self.survey.name(box)}, from {ops}{held}"

    def role(self, box: Value) -> str:
        return "module" if box in self.outline.folded else self.survey.role(box)

    def _place(self, name: str, box: Value, rows: list[str], role: str, **look: str) -> None:
        """Put a card in the frame that `box` is in."""
        frame = id(None)
        for call in self.outline.calls(box)[: self.outline.depth]:
            self._frames[frame][id(call)] = call
            frame = id(call)
        self._roles.add(role)
        self._cards[frame].append((name, f"<{table(*rows)}>", LOOKS.get(role, {}) | look))

    def _add_frame(self, graph: Any, frame: int, name: str, level: int) -> None:
        for card, label, look in self._cards[frame]:
            graph.node(card, label, id=card, tooltip=" ", **look)
        for n, (inner, call) in enumerate(self._frames[frame].items()):
            with graph.subgraph(name=f"{name}_{n}") as cluster:
                title = span(text.shortened(self.survey.title(call[0])), GREY, 11, bold=True)
                cluster.attr(label=f"<{title}>", labelloc="t", labeljust="l", margin="9", tooltip=" ")
                cluster.attr(
                    style="filled,rounded", color="#d3d9e0", fillcolor=("#f9fafb", "#eff2f5")[level % 2]
                )
                self._add_frame(cluster, inner, f"{name}_{n}", level + 1)

    def _add_card(self, box: Value) -> None:
        (name, formula), key = self.heading(box), self.outline.ids[box]
        fault, look = self.faults.get(box), {}
        rows = self._head_and_value(name, formula, self.survey.value(box), key)
        if box in self.gradients:
            fill, ink = self._shade(self.gradients[box])
            words = numbers(self.gradients[box], "grad", ink)
            rows.append(cell(words, bgcolor=fill, cellpadding=2, **_marked(f"{key}-grad", "gradient")))
            if (other := self.survey.other_grad(box)) is not None:
                rows.append(cell(numbers(other, ".grad holds", GREY, size=10)))
                self._roles.add(".grad")
        hidden = len(self.survey.uses.get(box, ())) - self._uses_shown[box]
        if hidden and self.outline.summarised:
            rows.append(cell(span(f"{text.count(hidden, 'use')} not shown", GREY, 10)))
        if fault:
            what = f"{'NaN' if fault.kind == 'nan' else 'inf'}{' gradient' * (fault.phase == 'backward')}"
            rows.insert(
                0, cell(span(f"{what} begins here", "white", 11, bold=True), bgcolor=RED, cellpadding=3)
            )
            rows.append(cell(span(f"{os.path.basename(fault.file)}:{fault.line}", RED, 10)))
            look = {"color": RED, "penwidth": "3"}
        self._place(key, box, rows, self.role(box), **look)

    def _head_and_value(self, name: str, formula: str, value: Any, key: str) -> list[str]:
        size = span(f"  {np.shape(value)}", GREY, 11) if np.ndim(value) else ""
        rows = [cell(span(text.shortened(name), size=13, bold=True) + size)] if name else []
        rows += [cell(span(line, GREY, 11)) for line in textwrap.wrap(formula, LINE_LENGTH)]
        alarming = self.faults and not np.isfinite(value).all()
        words = numbers(value, "", RED if alarming else INK, bold=bool(alarming))
        return [*rows, cell(words, **_marked(f"{key}-value", "value"))]

    def _shade(self, gradient: Any) -> tuple[str, str]:
        size = text.magnitude(gradient)
        if not 0 < size < math.inf:
            return (ALARM, RED) if size else (NO_SHADE, GREY)
        level = (math.floor(math.log10(size)) - self._lowest) // self._step
        return SHADES[level], "white" if level > 2 else INK

    def _edges_into(self, box: Value) -> list[tuple[str, str, dict[str, str]]]:
        outline, head = self.outline, self.outline.ids[box]
        edges = []
        for n, (node, slot) in enumerate(self.inlets[box]):
            x, key, look = node.inputs[slot], f"{head}-in{n}", {}
            if isinstance(x, Value):
                tail = outline.ids[outline.box(x)]
                look = {"weight": "4"} if x.inputs else {}  # Keeps the main line straight.
            else:
                tail, name = f"{head}c{n}", self.survey.operand(node, slot)
                rows = self._head_and_value(name if np.ndim(x) or name == "target" else "", "", x, tail)
                self._place(tail, self.survey.root if name == "data" else box, rows, "fixed")
            link = self.links(node).get(slot)
            if link and self.chain_rule and box not in outline.folded:
                look["label"] = f"<{self._edge_label(x, link)}>"
            carried = (link.share if link else 0) if self._values_are_finite else node.saved[slot + 1]
            if self.faults and not np.isfinite(carried).all():
                look |= {"color": RED, "penwidth": "1.8"}
            edges.append((tail, head, look | {"id": key, "tooltip": " "}))
            self.edges[box].append(key)
        hidden = len(outline.inlets(box)) - len(self.inlets[box])
        for (start, end), length in outline.jumps.items():
            if end is box:
                label = span(f"{text.count(length, 'step')} left out", RED, 11, bold=True)
                edges.append(
                    (outline.ids[start], head, {"label": f"<{label}>", "style": "dashed", "color": RED})
                )
                hidden -= 1
        if hidden > 0:
            rows = [cell(span(f"… {text.count(hidden, 'input')}", GREY, 11))]
            self._place(f"{head}more", box, rows, "gap", shape="plain")
            edges.append((f"{head}more", head, {"style": "dotted"}))
        return edges

    def _edge_label(self, x: Value, link: Link) -> str:
        lines = link.formula
        if link.slope is not None:  # Side by side, long lines would stretch the whole drawing.
            lines = (
                re.split(" (?=[×=])", str(link)) if self._sideways and len(str(link)) > 16 else [str(link)]
            )
        lines = [part for line in lines for part in textwrap.wrap(line, LINE_LENGTH)]
        rows = [span(f" {line} ", BLUE, 11) for line in lines]
        if link.slope is None and len(self.survey.uses[x]) > 1:  # With one use, the card shows the share.
            rows.append(numbers(link.share, "=", BLUE, size=11))
        self._roles.add("link")
        return table(cell("", height=8), *map(cell, rows), cell("", height=3), padding=0)

    def _legend(self) -> str:
        def note(words: str, colour: str = GREY, **attributes: Any) -> str:
            return cell(span(words, colour, 10), **attributes)

        keys = [
            note(f" {role} ", INK, border=round(float(look["penwidth"])), color=look["color"],
                 bgcolor=look["fillcolor"], style=look["style"].replace("filled", "solid").split(",")[-1])
            .replace(' style="solid"', "")
            for role, look in LOOKS.items()
            if role in self._roles and role != "module"
        ]  # fmt: skip
        lines, root = [], text.shortened(self.survey.name(self.survey.root))
        if self.gradients:
            keys.append(note("     gradient size, from"))
            for level, fill in enumerate(SHADES):
                bound = text.number(float(f"1e{self._lowest + level * self._step}"))
                keys.append(note(bound, "white" if level > 2 else INK, bgcolor=fill, width=34))
        elif self.wants_gradients and not self.survey.seeded:
            lines.append(
                note(f"{root} is not one number. To see gradients, draw a loss, or run backward(seed).")
            )
        if "link" in self._roles:
            lines.append(note("Edges, read backwards: incoming gradient × local slope = contribution", BLUE))
        if ".grad" in self._roles:
            lines.append(note("grad is for this graph alone; .grad also holds what other passes left there."))
        if self.outline.summarised:
            shown, total = len(self.outline.boxes), self.outline.total
            words = (
                f"Showing {shown:,} of {total:,} nodes; {total - shown:,} left out. Raise max_nodes for more."
            )
            lines.insert(0, cell(span(words, size=13, bold=True)))
        return table(
            cell("", height=8), cell(table("".join(keys or [cell("")]), spacing=3, padding=3)), *lines
        )


def _marked(name: str, title: str) -> dict[str, str]:
    """Attributes by which the page finds a cell. Graphviz 2 drops the id of one with no target."""
    return {"id": name, "title": title, "target": "_self"}
