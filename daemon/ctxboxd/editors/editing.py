"""Moved to ctxboxd.editors.installer."""

from ctxboxd.editors.installer import approvals_in as approvals_in
