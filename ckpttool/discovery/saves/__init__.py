"""Splits one save into its components, and accounts for each of its files."""
