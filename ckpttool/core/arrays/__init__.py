"""Lazy arrays describe where the elements of a tensor lie in files. Views rearrange them and read nothing."""
