"""Makes output appear whole or not at all, and deletes saves in the same way."""
