"""One module for each editor, listed in `table`, and the installer that they share."""
