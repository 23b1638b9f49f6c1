"""Moved to ctxboxd.rpc.listener."""

from ctxboxd.rpc.listener import from_launchd as from_launchd
