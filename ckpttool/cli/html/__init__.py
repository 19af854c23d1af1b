"""Pages that need nothing but themselves. Text reaches them only through `page.tag`, which escapes it."""
