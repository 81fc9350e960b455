#!/usr/bin/env python3
"""Draws the lines that race.py and quality.py print, joined by name. Needs matplotlib."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

Figures = dict[str, dict[str, float]]  # by server, then by workload
SWEEPS = {
    "deep_decode": ("Tokens of context", "Decode, tokens a second"),
    "batch": ("Clients", "Generated tokens a second"),
}


def draw_sweeps(panels: list[Axes], servers: Figures) -> None:
    for panel, (workload, (across, up)) in zip(panels, SWEEPS.items(), strict=True):
        panel.set_xscale("log", base=2)
        for server, figures in servers.items():
            names = [name for name in figures if name.startswith(f"{workload}:")]
            sizes = [int(name.split(":")[1]) for name in names]
            panel.plot(sizes, [figures[name] for name in names], "o-", label=server)
            panel.set_xticks(sizes, map(str, sizes))
        panel.set(xlabel=across, ylabel=up)


def draw_quality(panels: list[Axes], servers: Figures) -> None:
    """A server's name is its engine, a space, and its setting."""
    colours: dict[str, str] = {}
    for panel, workload in zip(panels, ("decode", "prefill"), strict=True):
        for server, figures in servers.items():
            if "kl" in figures and workload in figures:
                marker = "o" if server.startswith("corelm") else "s"
                point, (engine, _, setting) = (
                    (figures["kl"], figures[workload]),
                    server.partition(" "),
                )
                colour = colours.setdefault(engine, f"C{len(colours)}")
                label = None if engine in panel.get_legend_handles_labels()[1] else engine
                panel.plot(*point, marker, color=colour, label=label)
                panel.annotate(
                    setting, point, (0, 5), textcoords="offset points", ha="center", size=7
                )
        panel.margins(x=0.12)
        panel.set(xscale="log", xlabel="KL from float32", ylabel=f"{workload}, tokens a second")


def main() -> None:
    charts = {"sweeps": draw_sweeps, "quality": draw_quality}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", choices=charts)
    parser.add_argument("picture", type=Path)
    parser.add_argument("figures", nargs="+", type=Path)
    args = parser.parse_args()
    servers: Figures = defaultdict(dict)
    for path in args.figures:
        for line in map(json.loads, path.read_text().splitlines()):
            servers[line.pop("server")].update(line)
    picture, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    charts[args.chart](list(panels), servers)
    for panel in panels:
        panel.set_ylim(0, 1.1 * panel.dataLim.ymax)
        panel.grid(alpha=0.3)
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    picture.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
