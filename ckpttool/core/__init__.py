"""Models checkpoints as lazy arrays over bytes in files. Nothing here opens a file."""
