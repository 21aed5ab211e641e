"""The interactive page of `draw`: one HTML file that steps through the forward and the backward pass.

All its text is worked out here and embedded as JSON; the scripts in `static/` only show it. Each thing to
show comes with its time: the number of the step that reveals it, or 0 for the start.
"""

import json
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import numpy as np

from ...autograd import Value
from ...autograd.base.types import Operand
from ..common import text
from ..diagnose.findings import Finding
from .graph_picture import Arrow, GraphPicture

MAX_NAMES = 20_000  # of nodes that are not drawn, for the search to know
MAX_PLACES = 6  # of an array's NaNs or infinities
SCRIPTS = ("view.js", "page.js")


def page(picture: GraphPicture, findings: list[Finding]) -> str:
    """One HTML file that needs nothing else."""
    walkthrough = _Walkthrough(picture)
    data = {
        "title": text.shortened(picture.info.name(picture.info.root)),
        "leftOut": picture.left_out,
        "nodes": dict(walkthrough.cards()),
        "steps": walkthrough.steps(),
        "times": dict(walkthrough.times()),
        "findings": [walkthrough.finding(finding) for finding in findings],
        "undrawn": walkthrough.undrawn(),
    }
    svg, folder = picture.drawing.picture("svg").decode(), files(__package__) / "static"
    parts = {
        "style": (folder / "page.css").read_text("utf-8"),
        "script": "\n".join((folder / name).read_text("utf-8") for name in SCRIPTS),
        "svg": re.sub(r"<title>.*?</title>|<!--.*?-->", "", svg[svg.index("<svg") :]),
        "data": json.dumps(data).replace("<", "\\u003c"),  # No name can end the script element.
    }
    template = (folder / "page.html").read_text("utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda field: parts[field[1]], template)


class _Walkthrough:
    """Both passes over a picture's boxes, step by step."""

    def __init__(self, picture: GraphPicture) -> None:
        self.picture, self.outline, self.info = picture, picture.outline, picture.info
        computed = [box for box in self.outline.boxes if box.inputs]
        sending = [box for box in reversed(computed) if box in picture.gradients]
        self.forward = {box: n for n, box in enumerate(computed, 1)}
        self.backward = {box: n for n, box in enumerate(sending, len(computed) + 1)}
        self.end = len(computed) + len(sending)

    def gradient_time(self, box: Value) -> int:
        """When every use has contributed. With a use that is not drawn, when the gradient is needed."""
        users = [user for user, argnum in self.info.uses.get(box, ()) if self._sends(user, argnum)]
        own = self.backward.get(box, self.end)
        return max((self.backward.get(self.outline.box(user), own) for user in users), default=own)

    def _sends(self, user: Value, argnum: int) -> bool:
        return (
            bool(user.needs_input_grad) and user.needs_input_grad[argnum] and user in self.picture.gradients
        )

    def times(self) -> Iterator[tuple[str, int]]:
        """For the ids of the parts of cards, when they appear."""
        for box, key in self.picture.ids.items():
            value, gradient = self.forward.get(box, 0), self.gradient_time(box)
            yield from {f"{key}-value": value, f"{key}-grad": gradient, f"{key}-held": gradient}.items()
            if finding := self.picture.non_finite.get(box):
                time = self._time_of(finding)
                yield from {f"{key}-fault": time, f"{key}-line": time}.items()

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
            ("Module", info.module(box), 0),
            ("Formula", formula, 0),
            *_numbers("Value", info.value(box), computed),
        ]
        if box in picture.gradients:
            facts += _numbers("Gradient", picture.gradients[box], complete)
            if (other := info.other_grad(box)) is not None:
                facts += _numbers(".grad holds", other, complete)
        sent = self.backward.get(box, self.end)
        return {
            "name": name,
            "facts": [fact for fact in [*facts, ("Source", _quoted(*box.source), 0)] if fact[1]],
            "edges": [{"id": arrow.id, "from": arrow.tail} for arrow in picture.arrows[box]],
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
        return {"name": self.info.operand(node, argnum), "facts": facts, "edges": [], "computed": 0}

    def undrawn(self) -> list[tuple[str, str | None]]:
        """The names of the nodes that have no card, each with the id of the fold that it is in, if drawn."""
        nodes = [
            node for node in self.info.nodes if node not in self.picture.ids or node in self.outline.folded
        ]
        nodes.sort(key=lambda node: not (node.name or node.op is None))  # These are looked for most.
        return [
            (self.info.name(node), self.picture.ids.get(self.outline.box(node))) for node in nodes[:MAX_NAMES]
        ]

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
        received: dict[Value, list[Operand]] = defaultdict(list)
        told = [("Forward", box, self._forward(box)) for box in self.forward]
        told += [("Backward", box, self._backward(box, received)) for box in self.backward]
        return [
            {"pass": way, "node": self.picture.ids[box], "text": "\n".join(lines)} for way, box, lines in told
        ]

    def _headline(self, box: Value) -> str:
        name, formula = self.picture.heading(box)
        return f"{text.shortened(name)} {'gives' if box in self.outline.folded else '='} {formula}"

    def _forward(self, box: Value) -> list[str]:
        lines = [self._headline(box)]
        if box not in self.outline.folded:
            lines.append("= " + text.formula(box, [text.term(x) for x in box.saved[1 : text.LISTED + 2]]))
        return [*lines, f"= {text.summary(box.saved[0])}"]

    def _backward(self, box: Value, received: dict[Value, list[Operand]]) -> list[str]:
        """What a box sends to its inputs. It is added to what each has `received` so far."""
        picture, info = self.picture, self.info
        lines = [self._headline(box), f"has the gradient {text.summary(picture.gradients[box])}"]
        for arrow in picture.arrows[box]:
            node, argnum = arrow.edge
            if step := picture.chain_steps(node).get(argnum):
                x, so_far = node.inputs[argnum], received[node.inputs[argnum]]
                so_far.append(step.contribution)
                lines += ["", f"to {info.operand(node, argnum)}{step.note}", f"  {step}"]
                uses = sum(self._sends(*use) for use in info.uses[x])
                if len(so_far) < uses:
                    lines.append(f"  one of {uses:,} uses, whose contributions will add up")
                elif uses > 1:
                    lines.append(f"  the last of {uses:,} uses, which add up to {text.brief(sum(so_far))}")
        return lines


def _kind(role: str, x: Operand) -> str:
    return f"{role}, {x.dtype}, shape {x.shape}" if x.ndim else f"{role}, {x.dtype}"


def _quoted(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}\n{linecache.getline(file, line).strip()}".strip()


def _numbers(label: str, x: Operand, time: int) -> list[tuple[str, str, int]]:
    """An array as a grid. A large one shows its corners, so its NaNs and infinities are listed apart."""
    x = np.asarray(x)
    if not x.ndim:
        return [(label, str(x), time)]
    width = max(len(text.number(n)) for n in [0, *x.flat[:200], *x.flat[-200:]])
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
