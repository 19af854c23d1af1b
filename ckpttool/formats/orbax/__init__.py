"""Orbax, the checkpointer of JAX: trees of zarr arrays, in files of their own or in tensorstore's OCDBT database."""

from ckpttool.storage.files import Folder

NAME = "orbax"
STEP_METADATA, TREE_METADATA, MANIFEST = "_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"


def is_tree(folder: Folder) -> bool:
    """Each process writes a database of its own, which is only a part of the tree's."""
    if folder.name.startswith("ocdbt.process_"):
        return False
    has_parts = any(name.startswith("ocdbt.process_") for name in folder.folders)
    return has_parts or any(name in folder.files for name in (TREE_METADATA, MANIFEST, "_sharding"))
