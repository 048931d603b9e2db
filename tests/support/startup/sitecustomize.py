"""Python runs this first in the processes that tests start, most of which do little but import.

A quarter of their time would go to searching torch and transformers for garbage: again and again
as they load, and at the exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
