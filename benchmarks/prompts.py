"""Twenty prompts of five kinds, for benchmarks/speculation.py. Nothing was tuned on them."""

import colorsys
import inspect
import shlex
import statistics
import textwrap
from pydoc_data.topics import topics

_EDITS = [
    (inspect.getsource(statistics.median), "Rename `data` to `values`"),
    (inspect.getsource(colorsys.rgb_to_hsv), "Rename `maxc` to `largest`"),
    (inspect.getsource(shlex.quote), "Add type annotations"),
    (inspect.getsource(textwrap.indent), "Rename `prefix` to `margin`"),
]
PROMPTS = {
    "Chat": [
        "How do vaccines work?",
        "I have a weekend in Lisbon. What should I do?",
        "Write a short story about a robot that learns to bake.",
        "What are the arguments for and against a four-day week?",
    ],
    "Math": [
        "A tank holds 240 litres and loses 15 an hour. When is it a quarter full? Show each step.",
        "Find the roots of x^2 - 5x + 6, and explain how.",
        "A coat costs $80 after a discount of 20%. What did it cost before? Think step by step.",
        "What is the chance of two sixes in three throws of a die? Show your work.",
    ],
    "Code": [
        "Write a Python function that checks whether brackets are balanced.",
        "Write a Python class for an LRU cache, with an example.",
        "Write a C function that reverses a linked list.",
        "Write a Bash script that renames all .jpeg files in a folder to .jpg.",
    ],
    "Summary": [
        f"Summarize this text:\n\n{' '.join(topics[name].split()[:260])}"
        for name in ("objects", "exceptions", "naming", "id-classes")
    ],
    "Edit": [f"{change}, and give the whole function:\n\n{code}" for code, change in _EDITS],
}
