"""The daemon's socket, and the three protocols spoken on it: plain JSON-RPC, MCP, and the hook's."""
