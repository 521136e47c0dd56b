"""Draw the README's chart from the output of `benchmark.py --json`."""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

BARS = {
    "inductor": ("Inductor", "#c9ccd1"),
    "onnxruntime": ("ONNX Runtime", "#9aa0a8"),
    "openvino": ("OpenVINO", "#686e77"),
    "npu": ("ours", "#1a66b8"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="with every runner")
    parser.add_argument("chart", type=Path, help="such as docs/speed.svg")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_bytes())
    models = list(zip(*(run["models"] for run in results["runs"]), strict=True))

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(BARS)
    for index, (runner, (label, colour)) in enumerate(BARS.items()):
        heights = [
            statistics.median(row["eager_ms"] / row[f"{runner}_ms"] for row in rows)
            for rows in models
        ]
        places = [at - 0.4 + (index + 0.5) * width for at in range(len(models))]
        axes.bar(places, heights, width, label=label, color=colour)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(models)), [rows[0]["model"] for rows in models])
    axes.set_ylabel("speed-up over eager")
    axes.set_title("float32 on {threads} threads of an {cpu} CPU".format(**results), fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(BARS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
