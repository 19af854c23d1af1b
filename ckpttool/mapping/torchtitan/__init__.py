"""Translates torchtitan's models to and from the names and shapes of their Hugging Face files, as its adapters do."""
