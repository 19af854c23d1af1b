"""Reads and writes the store of an index and `.distcp` files, on which DCP and Megatron both build."""

import re

from ckpttool.storage.files import Folder

INDEX = ".metadata"
RANK_INDEX = re.compile(r"__(\d+)\.metadata")


def is_store(folder: Folder) -> bool:
    return any(name == INDEX or name.endswith(".distcp") or RANK_INDEX.fullmatch(name) for name in folder.files)
