"""The README's plot of whole models, from the docs' tables: python benchmarks/plot_models.py"""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
LLAMA_FLOOR = 620  # steps a second, if a step only read the weights
TOGETHER = "Tokens/s of a batch that starts together"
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
    axes.axvline(100, color="gray", linestyle="--")
    axes.set(title="generate, one sequence", xlabel="% of the memory floor")
    axes.invert_yaxis()


def beside_vllm(axes) -> None:
    rows = table("serving.md", TOGETHER)
    ways = (("Alone", "vLLM alone", VLLM, -0.2), ("The fused step", "vLLM with fp4kit", OURS, 0.2))
    for way, label, color, shift in ways:
        own = [row for row in rows if row["vLLM runs"] == way]
        each = [number(row[TOGETHER]) / number(row["Clients"]) for row in own]
        places = [place + shift for place in range(len(own))]
        axes.bar_label(axes.bar(places, each, 0.4, color=color, label=label), fmt="%.0f")
    axes.set_xticks(range(len(own)), [row["Clients"] for row in own])
    axes.axhline(LLAMA_FLOOR, color="gray", linestyle="--", label="The memory floor")
    axes.set(title="Llama-3.1-8B, served", xlabel="Clients", ylabel="Tokens/s for each client")
    axes.set_ylim(0, 1.25 * LLAMA_FLOOR)
    axes.legend(frameon=False, loc="upper center", ncols=2, fontsize="small")


def main() -> None:
    figure = Figure(figsize=(9, 3.6), dpi=130, layout="constrained")
    for axes, draw in zip(figure.subplots(1, 2), (beside_vllm, families), strict=True):
        draw(axes)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Whole models with FP4 weights on an H100")
    figure.savefig(DOCS / "models.png")


if __name__ == "__main__":
    main()
