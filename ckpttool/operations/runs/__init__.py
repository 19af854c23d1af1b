"""These operations act on a run: they pick, watch, prepare and delete its saves."""
