"""The entry point for the toolkit's and the SDK's torchrun and mpirun modes, which start only Python files."""

import sys

from samestep.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    main()
