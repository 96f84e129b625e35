"""What the tests of flows send."""

import numpy as np

MODEL = {f"layer{n}": np.arange(n, 20_000 * (n + 1), dtype="f4") for n in range(12)}
