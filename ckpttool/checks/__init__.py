"""One check a file. Each ends in a `Verdict`; those that look at values are observers of the one scan."""
