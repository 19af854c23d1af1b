"""Digests plain values, to tell whether they are the same in another process or another run."""

import hashlib


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()
