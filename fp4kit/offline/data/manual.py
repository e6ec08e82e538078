"""The text to score on when the user has none."""

import sys

from .reader import Data, open_data

MANUAL = "Python {}.{}'s manual".format(*sys.version_info)


def open_manual() -> Data:
    """Prose and code that every installation has."""
    from pydoc_data.topics import topics

    return open_data(list(topics.values()))
