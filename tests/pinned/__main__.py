import sys
import tempfile
from pathlib import Path

from tests.pinned.writes import DIGESTS, SOURCES, digests_of, pinned

found = pinned()
for name in SOURCES:
    if "".join(sys.argv[1:]) in name:
        with tempfile.TemporaryDirectory() as scratch:
            found[name] = digests_of(name, Path(scratch))
DIGESTS.write_text(
    "".join(f"{name} {label} {text}\n" for name in SOURCES for label, text in found.get(name, {}).items())
)
