"""Describes a Megatron checkpoint in the terms that its reader and its writer share."""
