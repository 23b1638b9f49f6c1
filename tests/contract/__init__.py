"""Checks that this version keeps the public contract, and opens the data that earlier versions stored."""
