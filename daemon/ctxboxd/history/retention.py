"""Keeps the content stores within their limits. What can be rebuilt gives way first. Call these from a thread."""

import glob
import os
import time
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

import apsw

from ctxboxd.history.backups import has_disk_space
from ctxboxd.history.checkout import remove_database, stored_calls
from ctxboxd.history.content import ContentStore
from ctxboxd.history.report import listed
from ctxboxd.history.steps import Change, StepReader
from ctxboxd.runs import journal
from ctxboxd.runs.store import folders_with_changes
from ctxboxd.support.caches import looks_like_build_output
from ctxboxd.support.errors import Refusal

_LARGE_BYTES = 1 << 20
_DAY = 86_400
# The ranks of a copy. The lowest gives way first, and within a rank the oldest.
_REBUILDABLE, _BUILD_OUTPUT, _SUPERSEDED, _NEEDED, _NEWEST = range(5)


class _Claim(NamedTuple):
    rank: int
    time: float
    step: str
    # Whether it is what a recorded job deleted within the last day. That took no new space, so it outlasts the limits.
    is_fresh_deletion: bool


def checkpoint_files(history_folder: str) -> list[str]:
    return glob.glob(f"{glob.escape(history_folder)}/checkpoints/*.db")


def remove_stale_checkpoints(history_folder: str, oldest: float, in_use: Collection[str]) -> None:
    """Removes those that haven't been used since `oldest`, and those of checkouts that have gone."""
    for file in set(checkpoint_files(history_folder)) - set(in_use):
        has_gone = True
        with suppress(apsw.CorruptError, apsw.NotADBError, apsw.SQLError), closing(_reader_of(file)) as db:
            has_gone = not any(os.path.isdir(root) for (root,) in db.execute("SELECT root FROM checkout"))
            has_gone &= not db.execute("SELECT count(*) FROM observations").get
        if has_gone or os.path.getmtime(file) < oldest:
            remove_database(file)


def trim(data: str, history_folder: str, content: ContentStore, max_step_bytes: float, wanted_bytes: int = 0) -> int:
    """Sweeps one project's store, and returns the bytes that only its steps need.

    Copies give way until those bytes are within `max_step_bytes`, and the store has room for `wanted_bytes` more.
    """
    step_bytes = 0

    def choose(sizes: dict[str, int]) -> dict[str, int]:
        nonlocal step_bytes
        try:
            # A key passes from a checkpoint to a step and never back, so the checkpoints are read first.
            kept = {key: sizes[key] for key in _keys_of_checkpoints(history_folder) & sizes.keys()}
            claims = _claims_of_steps(data)
        except (Refusal, apsw.Error):
            return sizes  # What a newer ctxbox or an unreadable checkpoint needs is unknown.
        room = min(content.max_bytes * 0.9 - wanted_bytes - sum(kept.values()), max_step_bytes)
        has_space = not sizes or has_disk_space(history_folder, 0)
        losers = set()
        for key in sorted((claims.keys() & sizes.keys()) - kept.keys(), key=claims.__getitem__, reverse=True):
            claim, size = claims[key], sizes[key]
            if not size or (step_bytes + size <= room and (has_space or claim.rank >= _NEEDED)):
                kept[key] = size
                step_bytes += size
            elif claim.rank == _NEWEST or (claim.is_fresh_deletion and has_space):
                kept[key] = 0 if claim.is_fresh_deletion else size
                step_bytes += kept[key]
            elif claim.rank >= _SUPERSEDED:
                losers.add(claim.step)
        if losers:
            subject = f"some copies of {listed(sorted(losers), max_names=20, budget=300)}"
            journal.append(data, "expired", subject, "they gave way to newer ones (limits.undoBytes, limits.runBytes)")
        return kept

    content.sweep(choose)
    return step_bytes


def fair_share(needs: Iterable[int], total: int) -> float:
    """Returns the most that any project may keep. One that needs less than an equal share loses nothing."""
    ordered = sorted(needs)
    for index, need in enumerate(ordered):
        if need > (share := total / (len(ordered) - index)):
            return share
        total -= need
    return float("inf")


def _reader_of(file: str) -> apsw.Connection:
    db = apsw.Connection(file, apsw.SQLITE_OPEN_READWRITE)
    db.set_busy_timeout(10_000)
    return db


def _keys_in(change: Change) -> list[str]:
    return [state.detail for state in (change.before, change.after) if state]


def _keys_of_checkpoints(history_folder: str) -> set[str]:
    keys: set[str] = set()
    for file in checkpoint_files(history_folder):
        with closing(_reader_of(file)) as db, db:
            keys.update(os.fsdecode(key) for (key,) in db.execute("SELECT detail FROM files"))
            for call in stored_calls(db):
                keys.update(
                    key for each in call.observations.values() for seen in each for key in _keys_in(seen.change)
                )
    return keys


def _claims_of_steps(data: str) -> dict[str, _Claim]:
    """Returns the strongest claim that any step has on each key."""
    reader = StepReader(data, project="")
    steps = sorted(filter(None, map(reader.step, folders_with_changes(data))), key=lambda step: -step.ended)
    claims: dict[str, _Claim] = {}
    seen_paths: set[str] = set()
    newest = next((step for step in steps if step.is_reported and not step.is_doubtful), None)
    for step in steps:
        try:
            changes = reader.changes(step).changes
        except Refusal:
            continue  # It is damaged.
        for change in changes:
            is_large = max(state.size for state in (change.before, change.after) if state) > _LARGE_BYTES
            if change.kind == "rebuildable":
                rank = _REBUILDABLE
            elif change.kind == "precious" and looks_like_build_output(change.path.removeprefix(step.root)):
                rank = _BUILD_OUTPUT
            elif step is newest or not step.is_finished:
                rank = _NEWEST
            else:
                rank = _SUPERSEDED if is_large and change.after and change.path in seen_paths else _NEEDED
            seen_paths.add(change.path)
            is_fresh = step.is_exact and not step.undoes and not change.after and step.ended > time.time() - _DAY
            claim = _Claim(rank, step.ended, step.id, is_fresh and rank >= _SUPERSEDED)
            for key in _keys_in(change):
                claims[key] = max(claim, claims.get(key, claim))
    return claims
