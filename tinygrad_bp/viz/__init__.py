"""Tools that show what a recorded graph or a training run did. They change nothing.

- `inspect/`: `explain` and `gradcheck`, for one gradient
- `diagnose/`: `diagnose`, which looks for what is wrong with a graph
- `draw/`: `draw` and `draw_network`, with Graphviz
- `plots/`: the `plot_*` functions, with matplotlib
- `common/`: what those four need to know about a graph. Start at `common/graph_info.py`.

The functions are exported by each folder, not from here, where `draw` and `diagnose` would hide the folders.
"""
