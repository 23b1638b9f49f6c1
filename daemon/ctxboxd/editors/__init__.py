"""One module for each editor, listed in `all_editors`, and the installer that they share."""
