"""Takes from a damaged save what is provably whole."""
