"""One module for each format of document. Each gives its text, its cuts, or both. No I/O."""
