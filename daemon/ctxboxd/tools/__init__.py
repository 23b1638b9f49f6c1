"""One module for each operation. `all_operations` lists them for JSON-RPC, MCP and the docs."""
