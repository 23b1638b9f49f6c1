"""The socket, its framing, and the two dialects spoken on it: plain JSON-RPC and MCP."""
