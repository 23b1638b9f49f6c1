"""Shows a number as a spreadsheet's format code does. Dates and times are always written as in ISO 8601."""

import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

EPOCH_1900 = datetime(1899, 12, 30)
_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|e[-+]0+|.', re.IGNORECASE | re.DOTALL)
_DIGITS = ("0", "#", "?")
_ROUNDING = Context(prec=700, rounding=ROUND_HALF_UP)


@lru_cache(512)
def _sections(code: str) -> list[list[str]]:
    """Returns the tokens of the code's parts, which are for positive numbers, negative ones and zero."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code[:255]):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')


def _date(value: float, tokens: list[str], epoch: datetime, plain: str) -> str | None:
    """Returns the value as a date, a time or a duration, if the format is for one."""
    letters = {token.lower() for token in tokens}
    if any(re.fullmatch(r"\[(h+|m+|s+)\]", token) for token in letters):
        minutes, seconds = divmod(round(abs(value) * 86400), 60)
        return f"{'-' if value < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    # Digits after the seconds are their fraction. Any others make this a number with a unit.
    if next((token for token in map(str.lower, tokens) if token in (*_DIGITS, "s")), "s") != "s":
        return None
    has_time = bool(letters & {"h", "s"})
    has_date = bool(letters & {"y", "d"}) or ("m" in letters and not has_time)
    if not (has_date or has_time):
        return None
    if not 0 <= value < (datetime.max - epoch).days + 1:
        return plain
    # Excel takes 1900 for a leap year.
    days = value + 1 if epoch == EPOCH_1900 and value < 60 else value
    precision = "milliseconds" if "0" in letters else "seconds" if "s" in letters else "minutes"
    moment = epoch + timedelta(seconds=round(days * 86400, 3 if "0" in letters else 0))
    if not has_date:
        return moment.time().isoformat(precision)
    return moment.isoformat(" ", precision) if has_time else moment.date().isoformat()


def _digits(number: Decimal, pattern: list[str]) -> str:
    """Fills a pattern that begins with a digit's place or the point, such as #,##0.00 or 000-0000."""
    places = "".join(token for token in pattern if token in (*_DIGITS, ".", ","))
    number = number.scaleb(-3 * (len(places) - len(places.rstrip(","))))
    whole_places, _, decimal_places = places.rstrip(",").partition(".")
    rounded = number.quantize(Decimal(1).scaleb(-len(decimal_places)), context=_ROUNDING)
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = f"{int(whole):,}" if "," in whole_places else whole.zfill(whole_places.count("0"))
    if decimals := decimals.rstrip("0").ljust(decimal_places.count("0"), "0"):
        return f"{whole}.{decimals}"
    if "," in places or "." in places:
        return whole
    text = ""
    for token in reversed(pattern):
        text, whole = (whole[-1:] + text, whole[:-1]) if token in _DIGITS else (_literal(token) + text, whole)
    return whole + text


def shown_number(value: float, code: str, epoch: datetime = EPOCH_1900) -> str:
    """Returns the number in its format. Fractions and conditions are rare, and give the plain number."""
    plain = str(value) if isinstance(value, int) else f"{value:.15g}"
    if code == "General" or not abs(value) < 1e300:
        return plain
    sections = _sections(code)
    if date := _date(value, sections[0], epoch, plain):
        return date
    has_own_sign = value < 0 and len(sections) > 1
    tokens = sections[1 if has_own_sign else 2 if value == 0 and len(sections) > 2 else 0]
    if re.search(r"\[[<>=]", code) or "/" in tokens or "@" in tokens:
        return plain
    filled = [n for n, token in enumerate(tokens) if token in _DIGITS or token.lower() == "general"]
    if not filled or (value == 0 and all(tokens[n] == "?" for n in filled)):
        return "".join(_literal(token) for token in tokens if token != "?").strip() or plain
    start, end = filled[0], filled[-1] + 1
    if tokens[start - 1 : start] == ["."]:
        start -= 1
    while tokens[end : end + 1] == [","]:
        end += 1
    number = abs(Decimal(plain)).scaleb(2 * tokens.count("%"))
    if exponent := next((n for n, token in enumerate(tokens) if token.lower().startswith(("e+", "e-"))), 0):
        decimals = "".join(tokens[start:end]).partition(".")[2]
        body, end = f"{float(number):.{len(decimals)}E}", exponent + 1
    elif tokens[start].lower() == "general":
        body = plain.lstrip("-")
    else:
        body = _digits(number, tokens[start:end])
    text = ("".join(map(_literal, tokens[:start])) + body + "".join(map(_literal, tokens[end:]))).strip()
    # A format may show a negative number only by its colour.
    return f"-{text}" if value < 0 and not (has_own_sign and re.search("[-−(▲△]", text)) else text
