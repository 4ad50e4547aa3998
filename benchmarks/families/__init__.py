"""One module per family, each with `jobs(setup)`. Only those that a run names are imported."""

# The central jobs come first, for a run that is cut short.
FAMILIES = (
    "products",
    "rows",
    "tables",
    "attention",
    "context",
    "encoding",
    "row_conv",
    "conv",
    "pooling",
    "overhead",
    "large",
    "graph_layers",
    "squares",
    "softmax",
    "linear",
    "graphs",
    "one_use",
    "widths",
    "scaling",
)
NEED_GEOMETRIC = ("graphs", "graph_layers")
HAVE_COMPILED_PEERS = (
    "attention",
    "context",
    "conv",
    "encoding",
    "graph_layers",
    "pooling",
    "row_conv",
    "softmax",
)
