"""Moved to ctxbox.startup."""

from ctxbox.startup import peer_uid as peer_uid
