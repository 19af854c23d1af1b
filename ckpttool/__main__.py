"""Starts the `ckpttool` program. A short command is mostly the start and end of Python, so both are trimmed."""

import gc
import importlib
import os

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"


def main() -> None:
    gc.disable()  # what is imported stays, so there is nothing to collect
    from ckpttool import cli

    if name := cli.named_command():
        if _BLAS_THREADS not in os.environ:
            # Our workers are the parallelism, and BLAS threads spin as they start. Child processes do not inherit this.
            os.environ[_BLAS_THREADS] = "1"
            importlib.import_module("numpy")
            del os.environ[_BLAS_THREADS]
        cli.load_command(name)
    gc.freeze()
    gc.set_threshold(100_000, 100, 10)  # an index is many small objects, and no cycles
    gc.enable()
    try:
        cli.main()
    finally:
        gc.freeze()  # or the interpreter's shutdown walks all of them, several times


if __name__ == "__main__":
    main()
