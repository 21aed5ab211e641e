"""Writing Graphviz's HTML-like labels, and turning DOT into a picture. This module imports graphviz."""

import base64
import html
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import graphviz

from ...autograd.base.types import Operand
from ...extras import require
from ...saving.atomic import write
from ..common import text

FONT = "Arial,Liberation Sans,sans-serif"
INK, GREY, BLUE, RED = "#1f2933", "#66717e", "#1b5fa8", "#c2410c"
# What XML forbids, and controls that would break a line or turn the text after them around.
UNSHOWABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

IN_WORDS = "A drawing. To see it, run this cell in a notebook, or give a path such as graph.svg."
FRAME = (
    '<iframe srcdoc="{}" title="Computation graph" sandbox="allow-scripts" allowfullscreen '
    'style="width: 100%; height: 560px; box-sizing: border-box; border: 1px solid #d9dee4">{}</iframe>'
)
# Jupyter crops a wide SVG output, but shrinks an image in HTML.
IMAGE = '<img src="data:image/svg+xml;base64,{}" alt="{}" style="max-width: 100%">'

# In a process of its own, the bundled Graphviz acts as `dot` does: Ctrl-C stops it and it prints nothing.
BUNDLED_DOT = (
    "import re, sys, pygraphviz\n"
    "for source in re.split('(?<=\\n}\\n)(?=digraph)', sys.stdin.buffer.read().decode()):\n"
    "    graph = pygraphviz.AGraph(string=source)\n"
    "    sys.stdout.buffer.write(graph.draw(None, sys.argv[1][2:], 'dot', ' '.join(sys.argv[2:])))"
)


def span(words: str, colour: str = INK, size: float = 12, bold: bool = False) -> str:
    """Text for an HTML-like label, shown as typed. Graphviz reads backslashes even there."""
    visible = UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], words)
    safe = html.escape(visible).replace("\\", "\\\\")
    safe = {"": " ", "]": "&#93;"}.get(safe, safe)  # Graphviz cannot parse these two as they are.
    return f'<font color="{colour}" point-size="{size}">{f"<b>{safe}</b>" if bold else safe}</font>'


def cell(content: str, **attributes: object) -> str:
    return "<td" + "".join(f' {key}="{setting}"' for key, setting in attributes.items()) + f">{content}</td>"


def table(*rows: str, spacing: int = 0, padding: int = 1) -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table border="0" cellspacing="{spacing}" cellpadding="{padding}">{body}</table>'


def numbers(x: Operand, title: str = "", colour: str = INK, **style: Any) -> str:
    """`text.brief` for a label, with a small matrix set out as a grid."""
    if not text.is_small_matrix(x):
        return span(f"{title} {text.brief(x)}".lstrip(), colour, **style)
    rows = ["".join(cell(span(f" {text.number(n)} ", colour, **style)) for n in row) for row in x]
    if title:
        rows.insert(0, cell(span(title, colour, **style), colspan=len(x[0])))
    return table(*rows, padding=0)


def checked_path(path: str | os.PathLike[str] | None, *formats: str) -> Path | None:
    """The path to write to, refused before any work is done if it cannot be one."""
    if path is None:
        return None
    path = Path(path)
    if path.suffix.lower()[1:] not in formats:
        raise ValueError(f"Cannot tell the format of {str(path)!r}. End the name in .{', .'.join(formats)}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(path)!r}: make the folder {str(path.parent)!r} first.")
    return path


def run_dot(source: str, format: str) -> bytes:
    """Lay out DOT. Several graphs give their pictures one after another."""
    if program := shutil.which("dot"):
        command = [program]
    else:
        require("pygraphviz", "plot", "Without Graphviz's dot program on the PATH, drawing")
        command = [sys.executable, "-P", "-c", BUNDLED_DOT]
    command.append(f"-T{format}")
    if format == "png":
        command += ["-Gdpi=144", "-Gsize=100,60"]  # sharp, but of a bounded size
    done = subprocess.run(command, input=source.encode(), capture_output=True)
    if done.returncode or not done.stdout:
        raise RuntimeError(
            f"Graphviz could not make the {format}: {done.stderr.decode(errors='replace').strip()[-500:]}"
        )
    return done.stdout


class Drawing(graphviz.Digraph):
    """A Digraph that needs no `dot` program for `pipe`, `render` and `view`, or to show in Jupyter."""

    page: Callable[[], str] | None = None  # makes the interactive page, if Jupyter should show that

    def picture(self, format: str) -> bytes:
        """The content of a "dot", "svg", "png" or "pdf" file."""
        return self.source.encode() if format == "dot" else run_dot(self.source, format)

    def pipe(self, format: str | None = None, *args: Any, encoding: str | None = None, **kwargs: Any) -> Any:
        if args or kwargs or shutil.which("dot"):
            return super().pipe(format, *args, encoding=encoding, **kwargs)
        content = self.picture(format or self.format)
        return content.decode(encoding) if encoding else content

    def render(self, *args: Any, **kwargs: Any) -> str:
        if shutil.which("dot"):
            return super().render(*args, **kwargs)
        return self._render_without_dot(*args, **kwargs)

    def _render_without_dot(self, filename: Any = None, directory: Any = None, **given: Any) -> str:
        name = given.get("outfile") or f"{filename or self.filename}.{given.get('format') or self.format}"
        path = Path(directory or self.directory, name)
        content = self.picture(path.suffix.lower()[1:])
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, content)
        if given.get("view"):
            graphviz.view(path)
        return str(path)

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> dict[str, str]:
        try:
            if self.page is None:
                svg = self.picture("svg")
                image = IMAGE.format(base64.b64encode(svg).decode(), IN_WORDS)
                return {"text/html": image, "image/svg+xml": svg.decode(), "text/plain": IN_WORDS}
            # A frame keeps the page's styles, keys and ids apart from the notebook's.
            return {"text/html": FRAME.format(html.escape(self.page()), IN_WORDS), "text/plain": IN_WORDS}
        except ImportError as missing:
            return {"text/plain": str(missing)}
