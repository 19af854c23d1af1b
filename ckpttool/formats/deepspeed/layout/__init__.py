"""Describes a DeepSpeed checkpoint in the terms that its reader and its writer share."""
