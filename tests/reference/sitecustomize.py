"""Makes the judges' garbage collector cheaper. `setup` installs this file, and Python imports it at start-up.

Each full collection walks all that a framework's import has made, and in a forked rank it copies those pages.
"""

import atexit
import gc
import os

gc.set_threshold(100_000)
os.register_at_fork(before=gc.freeze)
atexit.register(gc.freeze)
