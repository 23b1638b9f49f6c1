"""The commands that run as the user's own process. They aren't RPC methods, so no agent's tool can call them."""
