"""What later versions owe to this one: its public contract, and what it stored."""
