"""One module for each language, listed in `table`, and what they share."""
