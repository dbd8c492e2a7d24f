"""The tables and the chart of docs/performance.md."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean, median

import matplotlib.pyplot as plt
import torch
from measure import Result, Time


@dataclass(frozen=True)
class Row:
    result: Result
    ours: Time
    peer: Time
    setups: str

    @property
    def speed_up(self) -> float:
        return self.peer.total / self.ours.total

    @property
    def is_sparse(self) -> bool:
        return self.result.case.is_sparse


def best_setups(results: list[Result]) -> list[Row]:
    """For each case, the peer's best forward with its best backward, against our median."""
    rows = []
    for _, group in groupby(results, lambda result: result.case.name):
        tried = list(group)
        peers = [(result.peer, result.setup) for result in tried if result.peer]
        forward = min((time.forward, setup) for time, setup in peers)
        backward = min((time.backward, setup) for time, setup in peers)
        ours = Time(
            median(result.ours.forward for result in tried),
            median(result.ours.backward for result in tried),
        )
        peer = Time(forward[0], backward[0])
        rows.append(Row(tried[0], ours, peer, f"{forward[1]}, {backward[1]}"))
    return rows


def split(time: Time) -> str:
    digits = 2 if time.total >= 1 else 3
    return f"{time.forward:.{digits}f} + {time.backward:.{digits}f}"


def teraflops(result: Result, time: Time) -> str:
    return f"{result.flops / time.total * 1e-9:.0f}"


def table(header: list[str], lines: list[list[str]]) -> str:
    if not lines:
        return ""
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def comparison(row: Row) -> list[str]:
    result = row.result
    times = [split(row.peer), split(row.ours), f"{row.speed_up:.2f}"]
    return [result.case.name, *times, teraflops(result, row.ours), f"{result.error:.1e}"]


def sweep_summary(results: list[Result], columns: list[str]) -> str:
    if not results:
        return ""
    rows = sorted(best_setups(results), key=lambda row: row.speed_up)
    mean = geometric_mean(row.speed_up for row in rows)
    return f"Geometric mean of {len(rows)} random shapes: {mean:.3f}\n\n" + table(
        ["Random shape", "cuDNN ms", *columns], [comparison(row) for row in rows]
    )


def tables(
    rows: list[Row], shapes: list[Result], variants: list[Result], swept: list[Result]
) -> str:
    columns = ["Seqweave ms", "Speed-up", "TFLOP/s", "Error"]
    dense = [row for row in rows if not row.is_sparse]
    new_masks = [row for row in rows if row.result.case.is_planned_on_gpu]
    means = [
        f"Geometric mean at head dim {dim}: {geometric_mean(row.speed_up for row in group):.3f}\n"
        for dim, group in groupby(dense, lambda row: row.result.case.shape[3])
    ]
    card = [*(row.result for row in rows), *shapes, *variants, *swept][0].card
    parts = [
        f"{card}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}\n",
        table(
            ["Layout", "FlexAttention ms", *columns, "Plan ms", "FlexAttention's set-ups"],
            [
                [*comparison(row), f"{row.result.plan_milliseconds:.0f}", row.setups]
                for row in rows
                if row.is_sparse and row not in new_masks
            ],
        ),
        table(
            ["New mask", "FlexAttention ms", *columns, "FlexAttention's set-ups"],
            [[*comparison(row), row.setups] for row in new_masks],
        ),
        table(["Mask and shape", "cuDNN ms", *columns], [comparison(row) for row in dense]),
        "".join(means),
        table(
            ["Case", "Peer ms", *columns, "Peer"],
            [[*comparison(row), row.result.case.peer] for row in best_setups(shapes)],
        ),
        table(
            ["Options", "ms", "TFLOP/s"],
            [[each.case.name, split(each.ours), teraflops(each, each.ours)] for each in variants],
        ),
        sweep_summary(swept, columns),
    ]
    return "\n".join(part for part in parts if part)


def chart(rows: list[Row], path: Path) -> None:
    rows = [row for row in rows if not row.result.case.is_planned_on_gpu] or rows
    panels = {
        "FlexAttention": [row for row in rows if row.is_sparse],
        "cuDNN": [row for row in rows if not row.is_sparse],
    }
    panels = {peer: own for peer, own in panels.items() if own}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "seqweave", "font.size": 9}
    figure, axes = plt.subplots(
        1, len(panels), figsize=(11, 3.8), squeeze=False, layout="constrained"
    )
    for panel, (peer, own) in zip(axes[0], panels.items(), strict=True):
        rates = [
            [row.result.flops * 1e-9 / time.total for time in (row.ours, row.peer)] for row in own
        ]
        ours, theirs = zip(*rates, strict=True)
        places = range(len(own))
        bars = panel.barh([y - 0.2 for y in places], ours, 0.4, color="#1f6feb", label="Seqweave")
        panel.barh([y + 0.2 for y in places], theirs, 0.4, color="#afb8c1", label=peer)
        panel.bar_label(bars, [f"{row.speed_up:.2f}x" for row in own], padding=3)
        panel.set_yticks(places, [row.result.case.name for row in own])
        panel.invert_yaxis()
        panel.margins(x=0.14)
        panel.set_xlabel("Useful TFLOP/s, forward plus backward")
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    figure.suptitle(f"bfloat16 on one {rows[0].result.card}")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
