"""stats: what ctxbox put in conversations, against what the editors would have shown."""

from collections import defaultdict
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import asdict

from ctxboxd.runs.usage import REQUESTS, Tally
from ctxboxd.support.text import counted, human_size
from ctxboxd.tools.operation import Call, Params, Reply, operation

_BAR_WIDTH = 16
_LEGEND = (
    "Shown: what the editor would have given the model, after its own cuts. Saved: that, less all that ctxbox added.\n"
    "The tables count each text once, and the tool list once for each conversation."
)


class StatsParams(Params, kw_only=True):
    days: Annotated[int, Meta(ge=1)] = 14
    bars: bool = False


class StatsReply(Reply, kw_only=True):
    total: dict[str, int]
    by_tool: dict[str, dict[str, int]]
    by_day: dict[str, dict[str, int]]
    # The same, with each text counted for every request that carried it. Its `calls` are the requests.
    over_requests: dict[str, int]


def _figures(tally: Tally) -> dict[str, Any]:
    return asdict(tally) | {"saved": tally.saved}


def _signed_size(size: int) -> str:
    return f"-{human_size(-size)}" if size < 0 else human_size(size)


def _over_requests(tally: Tally) -> str:
    return (
        f"Each request carries the whole conversation again. Over about {counted(tally.calls, 'request')}: "
        f"shown {human_size(tally.shown)}, returned {human_size(tally.returned)}, saved {_signed_size(tally.saved)}."
    )


def _table(title: str, rows: dict[str, Tally], bars: bool) -> list[str]:
    widest = max(abs(tally.saved) for tally in rows.values()) or 1
    lines = [f"{title:<20}{'calls':>7}{'produced':>10}{'shown':>10}{'returned':>10}{'saved':>10}"]
    for name, tally in rows.items():
        saved = tally.saved
        block = "░" if saved < 0 else "█"
        sizes = map(_signed_size, (tally.produced, tally.shown, tally.returned, saved))
        bar = block * round(_BAR_WIDTH * abs(saved) / widest) if bars else ""
        lines.append(f"{name:<20}{tally.calls:>7,}{''.join(f'{size:>10}' for size in sizes)}  {bar}".rstrip())
    return [*lines, ""]


@operation("stats", "What ctxbox saved or added, by tool and day.")
async def stats(call: Call, params: StatsParams) -> Reply:
    total, requests = Tally(), Tally()
    by_tool: dict[str, Tally] = defaultdict(Tally)
    by_day: dict[str, Tally] = defaultdict(Tally)
    for day, tools in sorted(call.services.usage.days.items())[-params.days :]:
        for tool, tally in tools.items():
            for group in (requests,) if tool == REQUESTS else (total, by_tool[tool], by_day[day]):
                group.add(tally)
    text = "No calls yet."
    if by_day:
        tables = _table("tool", by_tool, params.bars) + _table("day", by_day | {"total": total}, params.bars)
        text = "\n".join([*tables, _LEGEND, *([_over_requests(requests)] if requests.calls else [])])
    return StatsReply(
        text=text,
        total=_figures(total),
        by_tool={name: _figures(tally) for name, tally in by_tool.items()},
        by_day={name: _figures(tally) for name, tally in by_day.items()},
        over_requests=_figures(requests),
    )
