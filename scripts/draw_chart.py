"""Draws jaxmind's speed as a multiple of a peer's, for each workload that both have run.

Usage: python scripts/draw_chart.py RESULTS.jsonl PEER CHART.svg [LABEL]
The results are from `jaxmind bench --json`. LABEL names the peer in the title, with its version.
Needs matplotlib.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

FASTER, SLOWER = "#3b6fb6", "#c8553d"


def read_rates(results: str, peer: str) -> tuple[str, dict[str, tuple[float, float]]]:
    """The device, and jaxmind's and the peer's rates by workload, the highest ratio first."""
    rows = [json.loads(line) for line in Path(results).read_text().splitlines() if line]
    ours, theirs = (
        {row["workload"]: row for row in rows if row["engine"] == engine}
        for engine in ("jaxmind", peer)
    )
    if not (names := [name for name in ours if name in theirs]):
        sys.exit(f"{results} has no workload that both jaxmind and {peer} have run")
    if unpaired := sorted(ours.keys() ^ theirs.keys()):
        print(f"Only one engine has run {', '.join(unpaired)}", file=sys.stderr)
    devices = sorted({engine[name]["device"] for engine in (ours, theirs) for name in names})
    if len(devices) > 1:
        sys.exit(f"{results} mixes devices: {', '.join(devices)}")
    rates = {n: (ours[n]["tokens_per_second"], theirs[n]["tokens_per_second"]) for n in names}
    return devices[0], dict(sorted(rates.items(), key=lambda item: item[1][1] / item[1][0]))


def draw(results: str, peer: str, chart: str, peer_label: str | None = None) -> None:
    device, rates = read_rates(results, peer)
    ratios = [ours / theirs for ours, theirs in rates.values()]
    labels = [f"{a / b:.2f}x  ({a:,.0f} against {b:,.0f})" for a, b in rates.values()]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxmind"})
    figure, axes = plt.subplots(figsize=(8, 1 + 0.28 * len(rates)), layout="constrained")
    axes.barh(list(rates), ratios, color=[FASTER if ratio >= 1 else SLOWER for ratio in ratios])
    for row, (ratio, label) in enumerate(zip(ratios, labels, strict=True)):
        # A loss's label starts past the line, which would otherwise cross it.
        axes.annotate(label, (max(ratio, 1), row), (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.set(xlim=(0, 1.6 * max(1, *ratios)), ylim=(len(rates) - 0.4, -0.6))
    figure.suptitle(f"Tokens/s as a multiple of {peer_label or peer}'s, on one {device}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(chart, metadata={"Date": None} if chart.endswith(".svg") else None)


if __name__ == "__main__":
    draw(*sys.argv[1:])
