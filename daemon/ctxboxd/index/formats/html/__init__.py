"""Turns a page into Markdown. `page.convert` is the way in."""
