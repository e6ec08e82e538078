"""Chooses each tree's size: that with the most accepted tokens for its estimated time.

No clock has a say, so a call's trees, and with them its roundings and draws, can be repeated.
"""

import numpy as np

from ...kernels.step.drafts import NODES, PARENTS, TOKENS
from ..step import Step

ROWS = (1, 4, 8, 16, NODES)
MOST_TOKENS = 64  # of a step. Beyond them a row costs about as much as it can gain.
_DECAY = 0.95  # a step
_FIRST_STEPS, _FIRST_HITS = 2.0, 0.5  # the weight of a first guess, in which node n has 0.5 / n


def step_costs(
    step: Step, sequences: int, launch: float = 2.3, doubling: int = 90
) -> dict[int, float]:
    """Microseconds on an H100 for each size that the batch allows. Only their ratios count.

    benchmarks/speculation.py fits the time of a `launch`, and the further tokens `doubling` a step.
    """

    def cost(rows: int) -> float:
        tokens = sequences * rows
        # Attending over a tree takes about a launch's time more, also where it is one launch.
        attending = sum(1 if op.heads.is_one_launch(rows) else 2 for op in step.attentions)
        launches = len(step.ops) + (rows > 1) * (attending + 2 * len(step.recurrences))
        reading = sum(op.bytes_read(tokens) for op in step.ops) / 3e6
        return (launch * launches + reading) * (1 + max(tokens - 8, 0) / doubling)

    return {rows: cost(rows) for rows in ROWS if sequences * rows <= MOST_TOKENS}


class Sizer:
    """It follows the text through each tree, also past the nodes that were checked."""

    def __init__(self, costs: dict[int, float], sequences: int) -> None:
        self._costs = costs
        self._steps = _FIRST_STEPS
        self._hits = _FIRST_STEPS * _FIRST_HITS / np.arange(1, NODES)  # from node 1 on
        # For each sequence, the trees that its text is still within, and the node in each.
        self._walks: list[list[tuple[dict[tuple[int, int], int], int]]] = [[]] * sequences

    def rows(self) -> int:
        tokens = np.append(0, self._hits.cumsum()) / self._steps + 1
        return max(self._costs, key=lambda rows: tokens[rows - 1] / self._costs[rows])

    def nodes(self, rows: int) -> int:
        """How many to draft, so that the next size shows what it would gain."""
        return next((size for size in self._costs if size > max(rows, ROWS[1])), max(self._costs))

    def note(self, trees: dict[int, tuple[np.ndarray, list[int]]]) -> None:
        """A step's tree and new tokens, for each sequence that still counts."""
        self._steps, self._hits = _DECAY * self._steps + 1, _DECAY * self._hits
        for sequence, (tree, tokens) in trees.items():
            pairs = zip(tree[PARENTS].tolist(), tree[TOKENS].tolist(), strict=True)
            walks = [*self._walks[sequence], (dict(zip(pairs, range(NODES), strict=True)), 0)]
            for token in tokens:
                walks = [(edges, node) for edges, at in walks if (node := edges.get((at, token)))]
                for _, node in walks:
                    self._hits[node - 1] += 1 / len(trees)
            self._walks[sequence] = walks
