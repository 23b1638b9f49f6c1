"""What ctxbox knows of git: the layout of a checkout, its config, its index file and its ignore rules."""
