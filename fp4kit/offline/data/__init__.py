"""Data as people have it, read for calibration and for scoring.

    files, hub data sets, Python objects -> records -> documents -> windows of token ids

Every step is lazy, so that memory follows the job and not the size of the data.
"""

from .reader import Data, DataSource, open_data
from .windows import first_windows, spread_windows

__all__ = ["Data", "DataSource", "first_windows", "open_data", "spread_windows"]
