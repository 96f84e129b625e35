"""`python -m tensord COMMAND...` is `tensord-run`."""

import sys

from ._commands import run

sys.exit(run())
