"""The knowledge base: extract, chunk, store, search, fetch and watch."""
