"""Moved to ctxboxd.editors.hooks.context."""

from ctxboxd.editors.hooks.context import parse_event as parse_event
