"""One module for each language. `language` has their base class, and `all_languages` lists them."""
