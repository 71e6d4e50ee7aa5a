"""The figures of a report. Each function returns a Matplotlib figure, and none touches pyplot's global state."""

import os

from copt.cache import cache_dir

# Matplotlib reads this when first imported, and would otherwise keep its list of fonts elsewhere in the user's home.
os.environ.setdefault("MPLCONFIGDIR", str(cache_dir("matplotlib")))
