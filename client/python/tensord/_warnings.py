"""What the library says about a call that has succeeded."""

from __future__ import annotations

import itertools
import os
import sys
import traceback
import warnings

_PACKAGE = os.path.dirname(__file__) + os.sep


def warn(text: str) -> None:
    """Blames the caller's own line. It does nothing with an empty text."""
    if text:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = list(itertools.takewhile(lambda file: file.startswith(_PACKAGE), files))
        warnings.warn(text, RuntimeWarning, stacklevel=len(ours) + 1)
