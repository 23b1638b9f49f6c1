"""The languages: which program runs each, and how a script is handed to it."""
