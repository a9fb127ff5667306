"""Draws the operators' results, as docs/operators.png, from the JSON of their two benchmarks."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

REFERENCE_OPERATORS = ("modulate_backward", "mhc_post_backward", "pad_backward", "strided_slice_backward")
# The colour, and the offset within an operator's row.
DTYPES = {"float32": ("#0072b2", -0.22), "float16": ("#e69f00", 0), "bfloat16": ("#009e73", 0.22)}


def operator_of(row: dict[str, Any]) -> str:
    """Variants, such as the modes of padding, share a row."""
    return row["operator"].split()[0]


def scatter(axes: Axes, rows: list[dict[str, Any]], key: str, operators: list[str]) -> None:
    for row in rows:
        colour, offset = DTYPES[row["dtype"]]
        style = {"alpha": 0.85} if row["size"] == "large" else {"fillstyle": "none", "alpha": 0.6, "mew": 0.7}
        axes.plot(row[key], operators.index(operator_of(row)) + offset, "o", color=colour, markersize=4, **style)
    for stripe in range(0, len(operators), 2):
        axes.axhspan(stripe - 0.5, stripe + 0.5, color="0.955", zorder=0, linewidth=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)


def draw(limit: dict[str, Any], pytorch: dict[str, Any]) -> Figure:
    names = {operator_of(row) for row in limit["results"] + pytorch["results"]}
    operators = [it for it in REFERENCE_OPERATORS if it in names]
    references = len(operators)
    operators += sorted(names - set(operators))

    figure = Figure(figsize=(11, 1.6 + 0.27 * len(operators)), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    scatter(left, [row for row in limit["results"] if row["size"] == "large"], "share_of_limit", operators)
    left.vlines([0.9, 0.75], [-0.5, references - 0.5], [references - 0.5, len(operators) - 0.5], "0.3", "dashed", lw=1)
    left.set(title="Share of the machine's limit", ylim=(len(operators) - 0.5, -0.5))
    left.set_xlim(left=0)
    left.set_yticks(range(len(operators)), operators)
    left.xaxis.set_major_formatter(PercentFormatter(1))

    scatter(right, pytorch["results"], "speedup", operators)
    right.axvline(1 / 1.1, color="0.3", linestyle="dashed", linewidth=1)
    peer = "the better of eager and compiled" if pytorch["compiled"] else "eager"
    right.set_title(f"Speedup over PyTorch {pytorch['torch'].split('+')[0]}\n({peer})")
    right.set_xscale("log", base=2)
    right.xaxis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:g}x"), minor_formatter=NullFormatter())

    keys = [Line2D([], [], color=colour, marker="o", ls="", label=name) for name, (colour, _) in DTYPES.items()]
    keys += [
        Line2D([], [], color="0.3", marker="o", ls="", label="large shape"),
        Line2D([], [], color="0.3", marker="o", ls="", fillstyle="none", label="awkward or tiny shape"),
        Line2D([], [], color="0.3", ls="dashed", lw=1, label="target"),
    ]
    title = f"{limit['target']}, {limit['threads']} threads"
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, title=title)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("limit", type=argparse.FileType(), help="the JSON of pullback_bench_operators")
    parser.add_argument("pytorch", type=argparse.FileType(), help="the JSON of bench/pytorch/operators.py")
    parser.add_argument("output", type=Path, help="the image to write")
    options = parser.parse_args()
    draw(json.load(options.limit), json.load(options.pytorch)).savefig(options.output)


if __name__ == "__main__":
    main()
