"""The search index of a project's code and documents.

Files go through `scanning`, `extract`, `chunking` and `writer`, and `sync` keeps them current. A query goes
through `reader`, `search`, `semantic`, `rerank` and `hits`. `knowledge_base` ties these together for one
project.
"""
