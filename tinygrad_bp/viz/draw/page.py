"""The interactive page of `draw`: one HTML file that steps through the forward and the backward pass.

All its text is worked out here and embedded as JSON; the scripts in `static/` only show it. Each thing to
show comes with its time: the number of the step that reveals it, or 0 for the start.
"""

import json
import linecache
import os
import re
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import numpy as np

from ...autograd import Value
from ...autograd.base.call_sites import format_line
from ...autograd.base.types import Operand
from ..common import text
from ..diagnose.findings import Finding
from .folding import Folder
from .graph_picture import Arrow, GraphPicture
from .narration import Narration
from .outline import Outline
from .render import run_dot
from .row_layout import MAX_CROSSINGS, RowLayout

MAX_NAMES = 20_000  # of nodes that are not drawn, for the search to know
MAX_PLACES = 6  # of an array's NaNs or infinities
SCRIPTS = ("view.js", "page.js")


def page(picture: GraphPicture, folder: Folder, findings: list[Finding], max_nodes: int) -> str:
    """One HTML file that needs nothing else. It has a view of the graph, and one inside each fold."""
    views, spare = [_Walkthrough(picture, folder)], max_nodes  # for the insides of all the folds
    for view in views:  # It grows, so the outer folds are served first.
        for box in view.outline.boxes:
            if fold := view.outline.folded.get(box):
                inside = Outline(picture.info, folder.inside(fold), fold)
                fits = not inside.exceeds(spare)
                if fits and RowLayout(inside, wrap=False).crossings <= MAX_CROSSINGS:
                    view.opens[box], spare = len(views), spare - inside.total
                    views.append(_Walkthrough(picture.with_outline(inside), folder))
    drawn = run_dot("".join(view.picture.drawing.source for view in views), "svg").decode()
    svgs = re.findall(r"<svg.*?</svg>", re.sub(r"<title>.*?</title>|<!--.*?-->", "", drawn), re.DOTALL)
    data = [view.data(findings) | {"svg": svg} for view, svg in zip(views, svgs, strict=True)]
    static = files(__package__) / "static"
    parts = {
        "style": (static / "page.css").read_text("utf-8"),
        "script": "\n".join((static / name).read_text("utf-8") for name in SCRIPTS),
        # No name can end the script element.
        "data": json.dumps(data).replace("</", "<\\/").replace("<!", "\\u003c!"),
    }
    template = (static / "page.html").read_text("utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda field: parts[field[1]], template)


class _Walkthrough:
    """Both passes over a picture's boxes, step by step."""

    def __init__(self, picture: GraphPicture, folder: Folder) -> None:
        self.picture, self.outline, self.info = picture, picture.outline, picture.info
        self.narration = Narration(picture, folder.whole)
        self.opens: dict[Value, int] = {}  # the number of the view that shows a fold's inside
        computed = [box for box in self.outline.boxes if box.inputs and box not in self.outline.given]
        sending = [box for box in reversed(computed) if self.narration.sends(box)]
        self.forward = {box: n for n, box in enumerate(computed, 1)}
        self.backward = {box: n for n, box in enumerate(sending, len(computed) + 1)}
        self.end = len(computed) + len(sending)

    def data(self, findings: list[Finding]) -> dict[str, object]:
        fold = self.outline.inside
        root = text.shortened(self.info.name(self.info.root))
        return {
            "title": f"Inside {fold.title}" if fold else f"Graph of {root}",
            "leftOut": self.picture.left_out,
            "nodes": dict(self.cards()),
            "steps": self.steps(),
            "times": self.times(),
            "findings": [self.finding(x) for x in findings if not fold or x.node in set(fold.members)],
            "layers": self.layers(),
            "undrawn": self.undrawn(),
        }

    def gradient_time(self, x: Value) -> int:
        """When every use has contributed. With a use that is not drawn, when the gradient is needed."""
        users, fold = [user for user, _ in self.narration.sending_edges(x)], self.outline.inside
        if fold and users and users[0].serial < fold.parts[0].nodes[0].serial:
            return self.end + 1  # The backward pass leaves this fold before it comes to that use.
        own = self.backward.get(self.outline.box(x), self.end)
        return max((self.backward.get(self.outline.box(user), own) for user in users), default=own)

    def times(self) -> dict[str, int]:
        """For the ids of the parts of cards, when they appear."""
        times = {}
        for box, key in self.picture.ids.items():
            times[f"{key}-value"] = self.forward.get(box, 0)
            times[f"{key}-grad"] = times[f"{key}-held"] = self.gradient_time(box)
            if finding := self.picture.origins.get(box):
                times[f"{key}-fault"] = times[f"{key}-line"] = self._time_of(finding)
        return times

    def _time_of(self, finding: Finding) -> int:
        box = self.outline.box(finding.node)
        return self.forward.get(box, 0) if finding.phase == "forward" else self.backward.get(box, self.end)

    def cards(self) -> Iterator[tuple[str, dict[str, object]]]:
        for box, key in self.picture.ids.items():
            for arrow in self.picture.arrows[box]:
                if self.outline.source(arrow.edge) is None:
                    yield arrow.tail, self._constant(arrow)
            yield key, self._card(box)

    def _card(self, box: Value) -> dict[str, object]:
        picture, info = self.picture, self.info
        name, formula = picture.heading(box)
        computed, complete = self.forward.get(box, 0), self.gradient_time(box)
        facts = [
            ("Kind", _kind(picture.role(box), box), 0),
            ("Place", self.narration.place(box), 0),
            ("Formula", formula, 0),
        ]
        for weight in self.outline.members(box)[:-1]:
            if not weight.inputs and weight in picture.gradients:
                gradient = text.summary(picture.gradients[weight])
                facts.append((f"Gradient of {info.name(weight)}", gradient, self.gradient_time(weight)))
        facts += _numbers("Value", info.value(box), computed)
        if box in picture.gradients:
            facts += _numbers("Gradient", picture.gradients[box], complete)
            if (other := info.other_grad(box)) is not None:
                facts += _numbers(".grad holds", other, complete)
        if box in self.outline.folded and box not in self.opens:
            facts.insert(0, ("Too large to open", "Raise max_nodes, or draw a smaller graph.", 0))
        sent = self.backward.get(box, self.end)
        return {
            "name": name,
            "facts": [fact for fact in [*facts, ("Source", _quoted(*box.source), 0)] if fact[1]],
            "edges": [{"id": arrow.id, "from": arrow.tail} for arrow in picture.arrows[box]],
            "opens": self.opens.get(box),
            "computed": computed,
            "sent": sent,
            "alarmed": sent if picture.values_are_finite else computed,
        }

    def _constant(self, arrow: Arrow) -> dict[str, object]:
        node, argnum = arrow.edge
        x = np.asarray(node.saved[argnum + 1])
        facts = [
            ("Kind", _kind("fixed", x), 0),
            *_numbers("Value", x, 0),
            ("Used in", f"{self.info.name(node)} = {self.info.formula(node)}", 0),
            ("Source", _quoted(*node.source), 0),
        ]
        return {"name": self.outline.constant_name(arrow.edge), "facts": facts, "edges": [], "computed": 0}

    def layers(self) -> dict[str, list[str]]:
        """For the search: the ids of the cards in each module, and in each time step."""
        cards: dict[str, list[str]] = {}
        for box in self.forward:
            for name in self.narration.enclosing(box):
                cards.setdefault(name, []).append(self.picture.ids[box])
        return cards

    def undrawn(self) -> list[tuple[str, str | None]]:
        """The nodes, modules and time steps that have no card, each with the id of its fold, if drawn."""
        fold = self.outline.inside
        nodes = fold.members if fold else self.info.nodes
        nodes = [node for node in nodes if node not in self.picture.ids or node in self.outline.folded]
        nodes.sort(key=lambda node: not (node.name or node.op is None))  # These are looked for most.
        folds = {node: self.picture.ids.get(self.outline.box(node)) for node in nodes[:MAX_NAMES]}
        names = [(self.info.name(node), key) for node, key in folds.items()]
        places = [
            (name, key)
            for node, key in folds.items()
            if key
            for name in self.narration.enclosing_within_fold(node)
        ]
        return [*names, *dict.fromkeys(places)]

    def finding(self, finding: Finding) -> dict[str, object]:
        return {
            "node": self.picture.ids.get(self.outline.box(finding.node)),
            "time": self._time_of(finding),
            "summary": finding.summary,
            "source": _quoted(finding.file, finding.line),
            "cause": finding.cause,
            "remedy": finding.remedy,
        }

    def steps(self) -> list[dict[str, object]]:
        narrated = [("Forward", box, self.narration.forward(box)) for box in self.forward]
        narrated += [("Backward", box, self.narration.backward(box)) for box in self.backward]
        return [
            {
                "pass": phase,
                "node": self.picture.ids[box],
                "place": self.narration.place(box),
                "text": "\n".join(lines),
            }
            for phase, box, lines in narrated
        ]


def _kind(role: str, x: Operand) -> str:
    return f"{role}, {x.dtype}, shape {x.shape}" if x.ndim else f"{role}, {x.dtype}"


def _quoted(file: str, line: int) -> str:
    return f"{os.path.basename(format_line(file, line))}\n{linecache.getline(file, line).strip()}".strip()


def _numbers(label: str, x: Operand, time: int) -> list[tuple[str, str, int]]:
    """An array as a grid. A large one shows its corners, so its NaNs and infinities are listed apart."""
    x = np.asarray(x)
    if not x.ndim:
        return [(label, str(x), time)]
    corners = x if x.size <= 200 else x[np.ix_(*([0, 1, -2, -1] if n > 4 else range(n) for n in x.shape))]
    width = max(len(text.number(n)) for n in [0, *corners.flat])
    formats: Any = {"float_kind": lambda n: text.number(n).rjust(width)}
    grid = np.array2string(x, 10_000 if x.ndim > 1 else 40, threshold=200, edgeitems=2, formatter=formats)
    odd = []
    for word, mask in {"NaN": np.isnan(x), "infinite": np.isinf(x)}.items():
        if mask.any() and x.size > text.LISTED:
            places = [str(place.tolist()) for place in np.argwhere(mask)[:MAX_PLACES]]
            if mask.sum() > MAX_PLACES:
                places.append("…")
            odd.append(f"{mask.sum():,} of {x.size:,} {word}, at {', '.join(places)}")
    facts = [(label, grid, time)]
    if odd:
        facts.append((f"Not finite, in the {label.split()[0].lower()}", "\n".join(odd), time))
    return facts
