"""One module for each operation. `table` lists them for JSON-RPC, MCP and the docs."""
