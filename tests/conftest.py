import os

# Where this is set, pytest explains a failed == with a full diff, which for a tensor takes hours.
os.environ.pop("CI", None)
