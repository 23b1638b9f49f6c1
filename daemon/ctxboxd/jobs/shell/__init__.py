"""`ctxbox shell`: the commands of one conversation, in a sandbox that they share."""
