"""Runs `samestep` or a script on a release's source, in place of the working tree's.

Usage: as_released.py SOURCE_FOLDER (samestep | SCRIPT) ARGUMENT...
"""

import runpy
import sys

source, *sys.argv = sys.argv[1:]
for name in [name for name in sys.modules if name.partition(".")[0] == "samestep"]:
    del sys.modules[name]  # the fork server has imported the working tree's
sys.path.insert(0, source)
assert __import__("samestep").__file__.startswith(source)
if sys.argv[0] == "samestep":
    runpy.run_module("samestep", run_name="__main__")
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
