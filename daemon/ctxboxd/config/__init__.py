"""Settings: their schema, how the layers combine, and the files that hold them."""
