"""The README's plot of whole models, from the docs' tables: python benchmarks/plot_models.py"""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
LLAMA_FLOOR = 620  # steps a second, if a step only read the weights
TOGETHER, ONE = "Tokens/s of a batch that starts together", "Tokens/s of one request"
OURS, VLLM = "C0", "C1"


def table(page: str, column: str) -> list[dict[str, str]]:
    """The rows of the page's first table with that column."""
    blocks = (DOCS / page).read_text("utf-8").split("\n\n")
    text = next(each for each in blocks if f"| {column} |" in each.partition("\n")[0])
    names, _, *rows = (line.strip("| ").split(" | ") for line in text.splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows]


def number(cell: str) -> float:
    return float(cell.replace(",", "").rstrip("%"))


def families(axes) -> None:
    rows = [row for row in table("performance.md", "At batch 16") if "lora" not in row["Shape"]]
    names = [row["Shape"].split(",")[0] for row in rows]
    shares = [number(row["Of the floor"]) for row in rows]
    bars = axes.barh(names, shares, color=OURS)
    axes.bar_label(bars, [f"{row['Tokens/s']} tokens/s" for row in rows], padding=-66, color="w")
    axes.set_title("generate, one sequence")


def served(way: str) -> dict[str, tuple[float, float]]:
    """Each case's tokens a second for one client, and its floor."""
    floors = {
        row["Shape"]: 100 * number(row["Tokens/s"]) / number(row["Of the floor"])
        for row in table("performance.md", "At batch 16")
    }
    llama, others = (
        [row for row in table("serving.md", column) if row["vLLM runs"] == way]
        for column in (TOGETHER, ONE)
    )
    return {
        f"Llama-3.1-8B, batch {row['Clients']}": (
            number(row[TOGETHER]) / number(row["Clients"]),
            LLAMA_FLOOR,
        )
        for row in llama
    } | {row["Shape"]: (number(row[ONE]), floors[row["Shape"]]) for row in others}


def beside_vllm(axes) -> None:
    ways = (("The fused step", "With fp4kit", OURS, -0.2), ("Alone", "vLLM alone", VLLM, 0.2))
    for way, label, color, shift in ways:
        cases = served(way)
        places = [place + shift for place in range(len(cases))]
        shares = [100 * rate / floor for rate, floor in cases.values()]
        bars = axes.barh(places, shares, 0.4, color=color, label=label)
        axes.bar_label(bars, [f"{rate:.0f}" for rate, _ in cases.values()], padding=2)
    axes.set_yticks(range(len(cases)), cases)
    axes.set_title("vLLM, tokens/s for each client")
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(0.95, 0), fontsize="small")


def main() -> None:
    figure = Figure(figsize=(10, 3.6), dpi=130, layout="constrained")
    for axes, draw in zip(figure.subplots(1, 2), (beside_vllm, families), strict=True):
        draw(axes)
        axes.axvline(100, color="gray", linestyle="--")
        axes.set_xlabel("% of the memory floor")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Whole models with FP4 weights on an H100")
    figure.savefig(DOCS / "models.png")


if __name__ == "__main__":
    main()
