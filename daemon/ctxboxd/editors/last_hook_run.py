"""Moved to ctxboxd.editors.installer."""

from ctxboxd.editors.installer import last_hook_run as last_hook_run
