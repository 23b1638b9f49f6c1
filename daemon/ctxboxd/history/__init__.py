"""What each run changed, the backups, and undo. `recorder` writes the record, and `undo_request` begins an undo."""
