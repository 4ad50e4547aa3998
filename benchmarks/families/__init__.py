"""One module per family, each with `jobs(setup)`. Only those that a run names are imported."""

FAMILIES = (
    "context",
    "conv",
    "encoding",
    "row_conv",
    "softmax",
    "pooling",
    "products",
    "widths",
    "large",
    "linear",
    "one_use",
    "scaling",
    "rows",
    "graphs",
    "overhead",
)
