"""Speculation with no second model: each step checks a tree of drafts, all on the device.

Every node picks its next token as plain decoding would, and a child is accepted only if it is that
token. So greedy decoding gives the same text, and sampling the same distribution.
"""

from .board import Choosing
from .rules import Rule
from .speculation import Speculation
from .speculator import Speculator

__all__ = ["Choosing", "Rule", "Speculation", "Speculator"]
