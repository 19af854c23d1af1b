"""The shard model: checkpoints as lazy arrays over bytes in files. Pure; nothing here opens a file."""
