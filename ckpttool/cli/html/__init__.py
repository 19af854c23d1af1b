"""Writes self-contained HTML pages. Text reaches them only through `page.tag`, which escapes it."""
