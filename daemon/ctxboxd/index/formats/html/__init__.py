"""Converts a web page to Markdown. `page.convert` is the entry point."""
