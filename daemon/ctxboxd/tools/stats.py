"""stats: bytes produced against bytes returned."""

from collections import defaultdict
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import asdict

from ctxboxd.runs.usage import EDITOR_OUTPUT_LIMIT, Tally
from ctxboxd.support.text import human_size
from ctxboxd.tools.operation import Call, Params, Reply, operation

_BAR_WIDTH = 16
_LEGEND = f"Saved: what an editor would show (up to {EDITOR_OUTPUT_LIMIT:,} bytes a call), less all that was returned."


class StatsParams(Params, kw_only=True):
    days: Annotated[int, Meta(ge=1)] = 14
    bars: bool = False


class StatsReply(Reply, kw_only=True):
    total: dict[str, int]
    by_tool: dict[str, dict[str, int]]
    by_day: dict[str, dict[str, int]]


def _figures(tally: Tally) -> dict[str, Any]:
    return asdict(tally) | {"saved": tally.saved}


def _table(title: str, rows: dict[str, Tally], bars: bool) -> list[str]:
    widest = max(abs(tally.saved) for tally in rows.values()) or 1
    lines = [f"{title:<20}{'calls':>7}{'produced':>10}{'returned':>10}{'saved':>10}"]
    for name, tally in rows.items():
        saved = tally.saved
        sign, block = ("-", "░") if saved < 0 else ("", "█")
        sizes = human_size(tally.produced), human_size(tally.returned), sign + human_size(abs(saved))
        bar = block * round(_BAR_WIDTH * abs(saved) / widest) if bars else ""
        lines.append(f"{name:<20}{tally.calls:>7,}{''.join(f'{size:>10}' for size in sizes)}  {bar}".rstrip())
    return [*lines, ""]


@operation("stats", "Bytes produced against bytes returned, by tool and day.")
async def stats(call: Call, params: StatsParams) -> Reply:
    total = Tally()
    by_tool: dict[str, Tally] = defaultdict(Tally)
    by_day: dict[str, Tally] = defaultdict(Tally)
    for day, tools in sorted(call.services.usage.days.items())[-params.days :]:
        for tool, tally in tools.items():
            for group in (total, by_tool[tool], by_day[day]):
                group.add(tally)
    text = "No calls yet."
    if by_day:
        tables = _table("tool", by_tool, params.bars) + _table("day", by_day | {"total": total}, params.bars)
        text = "\n".join([*tables, _LEGEND])
    return StatsReply(
        text=text,
        total=_figures(total),
        by_tool={name: _figures(tally) for name, tally in by_tool.items()},
        by_day={name: _figures(tally) for name, tally in by_day.items()},
    )
