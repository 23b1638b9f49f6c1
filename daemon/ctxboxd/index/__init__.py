"""The search index of a project's code and documents. `knowledge_base` ties it together for one project.

Files go through `scanning`, `chunking` and `writer`, and `sync` keeps them current. A query goes through `reader`,
`search`, `semantic`, `rerank` and `hits`.
"""
