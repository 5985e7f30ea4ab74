"""Draws one step of a file from --trace as a picture. It needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot as plt
from matplotlib.patches import Patch

COLOURS = {
    "attention": "#4477aa",
    "dense FFN": "#66ccee",
    "dispatch": "#ccbb44",
    "experts": "#228833",
    "combine": "#aa3377",
    "head": "#999999",
    "waiting": "#ee6677",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument(
        "traces", nargs="+", type=Path, help="a panel for the last step of each, named after it"
    )
    arguments = parser.parse_args()

    figure, panels = plt.subplots(
        len(arguments.traces), sharex=True, squeeze=False, figsize=(10, 4), layout="constrained"
    )
    for (panel,), path in zip(panels, arguments.traces, strict=True):
        events = [event for event in json.loads(path.read_text()) if event["ph"] == "X"]
        step = max(event["args"]["step"] for event in events)
        events = [event for event in events if event["args"]["step"] == step and event["name"] in COLOURS]
        origin = min(event["ts"] for event in events)
        threads = sorted({event["tid"] for event in events})
        for event in sorted(events, key=lambda event: -event["dur"]):  # Inner spans over outer ones.
            span = ((event["ts"] - origin) / 1000, event["dur"] / 1000)
            panel.broken_barh(
                [span], (threads.index(event["tid"]) - 0.4, 0.8), facecolor=COLOURS[event["name"]]
            )
        labels = [f"rank {(thread - 1) // 3}, micro-batch {(thread - 2) % 3}" for thread in threads]
        panel.set_yticks(range(len(threads)), labels)
        panel.invert_yaxis()
        panel.set_title(path.stem, loc="left")
    panels[-1][0].set_xlabel("ms")
    handles = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, fontsize="small"
    )
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
