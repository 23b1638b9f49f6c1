"""Editors and service managers: their hook formats, and installing ctxbox into them."""
