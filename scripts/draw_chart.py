"""Draws jaxmind's speed as a multiple of a peer's. Needs matplotlib.

Usage: python scripts/draw_chart.py RESULTS.jsonl PEER CHART.svg   (from `jaxmind bench --json`)
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def draw(results: str, peer: str, chart: str) -> None:
    rows = [json.loads(line) for line in Path(results).read_text().splitlines()]
    ours, theirs = (
        {row["workload"]: row["tokens_per_second"] for row in rows if row["engine"] == engine}
        for engine in ("jaxmind", peer)
    )
    # jaxmind's int4 result is compared with the peer's bfloat16 one.
    pairs = {
        name: (rate, theirs[dense])
        for name, rate in ours.items()
        if (dense := name.removesuffix("-int4")) in theirs
    }
    [device] = {row["device"] for row in rows}
    ratios = [rate / other for rate, other in pairs.values()]
    labels = [f"{a / b:.2f}x  ({a:,.0f} against {b:,.0f})" for a, b in pairs.values()]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxmind"})
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    axes.bar_label(axes.barh(list(pairs), ratios, color="#3b6fb6"), labels, padding=4)
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.set(
        xlim=(0, 1.4 * max(ratios)), title=f"Tokens/s as a multiple of {peer}'s, on one {device}"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(chart, metadata={"Date": None} if chart.endswith(".svg") else None)


if __name__ == "__main__":
    draw(*sys.argv[1:])
