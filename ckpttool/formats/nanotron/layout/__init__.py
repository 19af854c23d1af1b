"""Describes a nanotron checkpoint in the terms that its reader and its writer share."""
