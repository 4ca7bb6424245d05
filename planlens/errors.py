"""The one error and the one warning that planlens addresses to its users."""

import os
import sys
import warnings

_PACKAGE = os.path.dirname(__file__)


class PlanlensError(ValueError):
    """Something that the user can put right. The message says what, where and how."""


class PlanlensWarning(UserWarning):
    """The work goes on, but the user should know this before trusting the numbers."""


def warn(message: str) -> None:
    """Warn at the line of the user's code that called into planlens."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PlanlensWarning, stacklevel=level)
