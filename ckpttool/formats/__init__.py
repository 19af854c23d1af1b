"""One adapter for each format: how to recognise it, describe it as a `Checkpoint`, and lay it out again."""
