"""Pictures made with Graphviz.

`draw` (in `graph.py`) shows a computation. It finds the module calls and loops (`parts`), picks those to
merge into one box (`folding`) and the boxes to show (`outline`), wraps long pictures (`row_layout`) and
writes DOT (`graph_picture`, with `shades`). `page` makes that interactive, with the words of each step from
`narration` and the files in `static/`.

`draw_network` (in `network.py`) shows a model as neurons: `network_layers` finds them, and `network_picture`
writes DOT. `render` turns the DOT of either into a picture.
"""

from .graph import draw
from .network import draw_network

__all__ = ["draw", "draw_network"]
