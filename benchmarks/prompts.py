"""Prompts of five kinds. speculation.py times PROMPTS, and fit_trust.py fits to OTHERS alone."""

import colorsys
import inspect
import shlex
import statistics
import textwrap
from collections.abc import Callable
from pydoc_data.topics import topics


def _summary(topic: str) -> str:
    return f"Summarize this text:\n\n{' '.join(topics[topic].split()[:260])}"


def _edit(function: Callable[..., object], change: str) -> str:
    return f"{change}, and give the whole function:\n\n{inspect.getsource(function)}"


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
    "Summary": [_summary(topic) for topic in ("objects", "exceptions", "naming", "id-classes")],
    "Edit": [
        _edit(statistics.median, "Rename `data` to `values`"),
        _edit(colorsys.rgb_to_hsv, "Rename `maxc` to `largest`"),
        _edit(shlex.quote, "Add type annotations"),
        _edit(textwrap.indent, "Rename `prefix` to `margin`"),
    ],
}
OTHERS = [
    "Why is the sky blue?",
    "My sourdough does not rise. What could be wrong?",
    "Write a letter that thanks a neighbour for watering the plants.",
    "A train covers 150 km in 100 minutes. What is its speed in km/h? Show each step.",
    "Solve 3x + 7 = 5x - 9, and check the result.",
    "A garden is 12 m by 9 m. How long is its diagonal? Explain.",
    "Write a Python function that merges two sorted lists.",
    "Write a JavaScript function that counts the words in a string.",
    "Write an SQL query for each customer's largest order, and explain it.",
    *(_summary(topic) for topic in ("assignment", "comparisons", "import")),
    _edit(colorsys.hls_to_rgb, "Rename `m2` to `upper`"),
    _edit(statistics.median_low, "Add type annotations"),
    _edit(shlex.split, "Rename `lex` to `lexer`"),
]
