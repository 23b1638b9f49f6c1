"""The tables of a store, in the current format."""

FORMAT = 2
_STEMMED = "content='', contentless_delete=1, tokenize='porter unicode61 remove_diacritics 2'"

# A document is one version of a file, and its chunks, in order, are its text. A row of `places` says which version
# of a file one checkout has. The version is stored once, however many checkouts have it.
DOCUMENTS_SCHEMA = """
CREATE TABLE documents (
    id INTEGER PRIMARY KEY, source TEXT NOT NULL, name TEXT NOT NULL, digest BLOB, size INTEGER NOT NULL,
    skipped TEXT, is_code INTEGER NOT NULL, encoding TEXT NOT NULL
);
CREATE INDEX documents_by_name ON documents (source, name);
CREATE TABLE places (
    checkout TEXT NOT NULL, source TEXT NOT NULL, name TEXT NOT NULL, document INTEGER NOT NULL,
    path TEXT, stamp TEXT, recipe TEXT, PRIMARY KEY (source, checkout, name)
) WITHOUT ROWID;
CREATE INDEX places_by_document ON places (document);
"""
# `stems` has a row for each chunk, and `files` for each document of code. `fragments` finds words by their parts.
FULL_TEXT_SCHEMA = f"""
CREATE VIRTUAL TABLE stems USING fts5 (heading, body, name, defined, {_STEMMED});
CREATE VIRTUAL TABLE files USING fts5 (path, names, body, {_STEMMED});
CREATE TABLE words (id INTEGER PRIMARY KEY, word TEXT NOT NULL UNIQUE);
CREATE VIRTUAL TABLE fragments USING fts5 (word, content=words, content_rowid=id, columnsize=0, tokenize='trigram');
INSERT INTO stems (stems, rank) VALUES ('hashsize', 8388608);
INSERT INTO files (files, rank) VALUES ('hashsize', 8388608);
INSERT INTO fragments (fragments, rank) VALUES ('hashsize', 8388608);
"""
SCHEMA = f"""
CREATE TABLE sources (name TEXT PRIMARY KEY, definition TEXT NOT NULL);
{DOCUMENTS_SCHEMA}
CREATE TABLE chunks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, document INTEGER NOT NULL, digest INTEGER NOT NULL,
    first_line INTEGER NOT NULL, last_line INTEGER NOT NULL, heading TEXT NOT NULL, text TEXT NOT NULL
);
CREATE INDEX chunks_by_document ON chunks (document, digest);
{FULL_TEXT_SCHEMA}
PRAGMA user_version = {FORMAT};
"""
TABLES = {"sources", "documents", "places", "chunks", "stems", "files", "words", "fragments"}
TABLES_OF_FORMAT_1 = {"sources", "documents", "chunks", "stems", "trigrams", "words"}
