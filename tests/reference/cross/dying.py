"""Kills a job inside whatever code writes its next save."""

import os
import resource
import signal


def die_while_writing(size: int) -> None:
    """The kernel kills the process as soon as a file of it passes this size."""
    for descriptor in 1, 2:  # the launcher may keep them in a file
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
