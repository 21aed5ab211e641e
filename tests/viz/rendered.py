"""Reading drawings back from what Graphviz made of them."""

import re
import shutil
from importlib.util import find_spec
from xml.etree import ElementTree

import numpy as np
import pytest

SVG = "{http://www.w3.org/2000/svg}"
AWKWARD = [
    "w\\",
    "<in> <out>",
    "\\Nu",
    "a&lt;b",
    "{a|b}",
    '"',
    "</script>",
    "翼长",
    "]",
    "]]>x]]",
    "a\\nb",
    "{{data}}",
    "<!--",
]
needs_graphviz = pytest.mark.skipif(
    not (shutil.which("dot") or find_spec("pygraphviz")), reason="needs Graphviz"
)


def groups(svg, kind):
    """The lines of text of each "node", "edge" or "cluster", by its title."""
    return [
        (group.findtext(f"{SVG}title"), [line.text.strip() for line in group.iter(f"{SVG}text")])
        for group in ElementTree.fromstring(svg).iter(f"{SVG}g")
        if group.get("class") == kind
    ]


def texts(svg):
    return [line.text.strip() for line in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def boxes(drawing):
    """A row for each node: the x and y of its centre (y points up), its width and its height."""
    layout = drawing.pipe(format="plain").decode()
    return np.array(re.findall(r"^node \S+ (\S+) (\S+) (\S+) (\S+) ", layout, re.MULTILINE), float)
