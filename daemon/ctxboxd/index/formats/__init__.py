"""One module for each format of document. Each converts it to Markdown, or finds its sections. No I/O."""
