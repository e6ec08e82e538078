"""The tables and the plot of linear.py and shards.py."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

GROUPS = {
    "M = 1, 4, 16": (1, 4, 16),
    "M = 32, 64": (32, 64),
    "M = 128, 256": (128, 256),
    "M = 512": (512,),
    "M = 2048": (2048,),
}


@dataclass(frozen=True)
class Result:
    group: str
    format: str
    tokens: int
    rows: int
    columns: int
    times: dict[str, float]  # microseconds, by contender


def _mean(results: list[Result], name: str) -> float:
    return geometric_mean(result.times[name] for result in results)


def _table(titles: list[str], rows: dict[tuple[object, ...], list[Result]]) -> str:
    titles = [*titles, "fp4kit, us", "Humming, us", "bf16, us", "Over Humming", "Over bf16"]
    lines = [titles, ["---"] * len(titles)]
    for labels, results in rows.items():
        ours = _mean(results, "fp4kit")
        peers = [_mean(results, n) if n in results[0].times else None for n in ("humming", "bf16")]
        times = [f"{time:.1f}" if time else "" for time in (ours, *peers)]
        ratios = [f"{time / ours:.2f}x" if time else "" for time in peers]
        lines.append([*map(str, labels), *times, *ratios])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _by_group(results: list[Result]) -> dict[tuple[object, ...], list[Result]]:
    groups = defaultdict(list)
    for result in sorted(results, key=lambda each: each.format, reverse=True):
        groups[result.format, result.group].append(result)
    return groups


def slower_groups(results: list[Result]) -> list[str]:
    return [
        f"{format}, {name}"
        for (format, name), group in _by_group(results).items()
        if _mean(group, "fp4kit") >= _mean(group, "humming")
    ]


def tables(results: list[Result]) -> tuple[str, str]:
    """Geometric means by group, and every case."""
    groups = _by_group(results)
    cases = {(each.format, each.tokens, each.rows, each.columns): [each] for each in results}
    return _table(["Format", "Cases"], groups), _table(["Format", "M", "N", "K"], cases)


def plot(results: list[Result], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    formats = list(dict.fromkeys(result.format for result in results))
    counts = sorted(
        {each.tokens for each in results if each.group in GROUPS and each.tokens <= 256}
    )
    figure = Figure(figsize=(4.5 * len(formats), 3.3), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(formats), sharey=True, squeeze=False)[0]
    for axes, format in zip(panels, formats, strict=True):
        large = [each for each in results if each.format == format and each.group in GROUPS]
        points = [[each for each in large if each.tokens == tokens] for tokens in counts]
        for name, label, color in (("fp4kit", "fp4kit", "C0"), ("humming", "Humming", "C1")):
            speedups = [_mean(point, "bf16") / _mean(point, name) for point in points]
            axes.plot(list(map(str, counts)), speedups, "o-", color=color, label=label)
        axes.axhline(1, color="gray", linestyle="--", label="bf16 cuBLAS")
        axes.set(title=format.upper(), xlabel="Tokens")
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="Speed over bf16", ylim=(0, None))
    panels[0].legend(frameon=False, loc="lower left", ncols=3)
    figure.suptitle(f"Linear layers of 8B and 70B models on an {device}")
    figure.savefig(path)
