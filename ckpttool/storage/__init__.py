"""The one place where files are listed, read, written and committed."""
