"""Wrapping a long drawing into rows of alternating direction, so that it has the shape of a slide.

Sizes are estimates, in points, so that the DOT does not depend on the fonts or on Graphviz being there.
"""

import math
from collections import Counter
from itertools import accumulate

from ...autograd import Value
from ..common import text
from .outline import Outline

SLIDE_WIDTH, SLIDE_HEIGHT = 1400, 750  # On a full HD screen, the small text of this much is 15 pixels high.
UNFOLDED = 1.25  # how much larger a picture may be if that lets it show every op
CARD_HEIGHT, BARE_WIDTH = 110, 210
MATRIX_COLUMN, MATRIX_ROW = 80, 22  # of a matrix that is shown in full; a row counts its gradient's too
MAX_BETWEEN_ROWS = 4  # edges from one row to the next
MAX_CROSSINGS = 20_000  # Graphviz takes seconds over these, and many minutes over ten times as many.


class RowLayout:
    """The row of each box, and the edges on which the drawing turns round."""

    def __init__(self, outline: Outline, wrap: bool = True) -> None:
        self.outline = outline
        self.edges = [(tail, box) for box in outline.boxes for tail in outline.sources(box)]
        self.column = self._columns()
        self.widths = [0] * (max(self.column.values()) + 1)
        self.heights: Counter[int] = Counter()
        for box, column in self.column.items():
            self.widths[column] = max(self.widths[column], self._width(box))
            self.heights[column] += CARD_HEIGHT + MATRIX_ROW * _grid(box)[0]
            self.heights[column - 1] += CARD_HEIGHT * sum(tail is None for tail in outline.sources(box))
        # Frames cannot bend, so rows go without. That will not do for the frames of several open layers.
        frames = {id(call): call for box in outline.boxes for call in outline.module_calls(box)}
        can_wrap = len(frames) < 2 or not any(map(outline.info.is_layer, frames.values()))
        self.scale = 1 if outline.folded else UNFOLDED
        too_long = sum(self.widths) > self.scale * SLIDE_WIDTH
        wrap = wrap and can_wrap and too_long
        self.bare = wrap and bool(outline.folded)  # an overview, with no labels
        if self.bare:
            self.widths = [min(width, BARE_WIDTH) for width in self.widths]
            for box, column in self.column.items():
                self.widths[column] = max(self.widths[column], MATRIX_COLUMN * _grid(box)[1])
        self.starts = [0, *self._breaks()] if wrap else [0]  # the first column of each row
        self.row = {box: sum(start <= c for start in self.starts) - 1 for box, c in self.column.items()}
        for tail, head in reversed(self.edges):
            if tail is not None and not tail.inputs:  # A leaf stays beside its first use.
                self.row[tail] = self.row[head]
        turns = {
            self.column[head]: (tail, head)
            for tail, head in self.edges
            if tail is not None and tail.inputs and self.column[tail] + 1 == self.column[head]
        }
        self.turns = {turns[start] for start in self.starts if start in turns}

    def beside(self, box: Value) -> list[Value]:
        """The other computed boxes in its column."""
        return [
            x for x, column in self.column.items() if column == self.column[box] and x.inputs and x is not box
        ]

    def place(self, box: Value) -> int:
        """How many columns from the left a box is, once the rows run to and fro."""
        ends = [*(start - 1 for start in self.starts[1 : self.row[box] + 1]), self.column[box]]
        return sum((end - start) * (-1) ** row for row, (start, end) in enumerate(zip(self.starts, ends)))

    @property
    def overflow(self) -> float:
        """How many times too large for a slide the drawing is."""
        rows = list(map(range, self.starts, [*self.starts[1:], len(self.widths)]))
        width = max(sum(self.widths[column] for column in row) for row in rows)
        height = sum(max(self.heights[column] for column in row) for row in rows)
        return max(width / SLIDE_WIDTH, height / SLIDE_HEIGHT) / self.scale

    @property
    def crossings(self) -> int:
        """How many columns the edges pass through. The time that Graphviz takes grows fast with this."""
        return sum(self.column[head] - self.column[tail] - 1 for tail, head in self.edges if tail is not None)

    def _columns(self) -> dict[Value, int]:
        """A box that starts a branch comes as late as it can, and any other straight after its inputs."""
        to_go = dict.fromkeys(self.outline.boxes, 0)
        for tail, head in reversed(self.edges):
            if tail is not None:
                to_go[tail] = max(to_go[tail], to_go[head] + 1)
        longest = max(to_go.values())
        column: dict[Value, int] = {}
        for box in self.outline.boxes:
            earlier = [column[tail] for tail in self.outline.sources(box) if tail is not None]
            column[box] = max(earlier) + 1 if earlier else longest - to_go[box]
        return column

    def _width(self, box: Value) -> int:
        """Of a card and the edges into it, whose labels are long between arrays."""
        if box in self.outline.folded or not box.inputs:
            return max(BARE_WIDTH, MATRIX_COLUMN * _grid(box)[1])
        return 290 if any(getattr(x, "ndim", 0) for x in box.inputs) else 150

    def _breaks(self) -> list[int]:
        """The columns that start a new row: evenly spaced, but where few edges pass."""
        change = [0] * (len(self.widths) + 1)
        for tail, head in self.edges:
            if tail is not None and (tail.inputs or self.column[head] > self.column[tail] + 1):
                change[self.column[tail] + 1] += 1
                change[self.column[head] + 1] -= 1
        crossing, before = list(accumulate(change)), [0, *accumulate(self.widths)]
        height = max(self.heights.values())
        count = round(math.sqrt(before[-1] / height * SLIDE_HEIGHT / SLIDE_WIDTH))
        count = max(2, count, min(count + 1, math.ceil(before[-1] / self.scale / SLIDE_WIDTH)))
        length = before[-1] / count
        breaks = []
        for n in range(1, count):
            offsets = {c: abs(before[c] / length - n) for c in range(2, len(self.widths) - 1)}
            near = [c for c, offset in offsets.items() if offset < 0.35 and crossing[c] <= MAX_BETWEEN_ROWS]
            if not near:
                return []
            breaks.append(min(near, key=lambda c: crossing[c] + 5 * offsets[c]))
        return breaks


def _grid(box: Value) -> tuple[int, ...]:
    """The rows and columns of the matrix that a card shows in full, if it does."""
    return box.shape if box.inputs and text.is_small_matrix(box.saved[0]) else (0, 0)
