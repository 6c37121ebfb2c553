"""Detects text that was meant as numbers or dates, and would silently become categories."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

_DIGITS = r"[-+−]?[.,]?\d[\d\s.,'’_]*"
_NUMBER = re.compile(rf"""=?["']?[-+−(]?[$€£¥]?\s?{_DIGITS}([eE][-+]?\d+)?\s?[%$€£)-]?"?""")
_WITH_UNIT = re.compile(rf"[$€£¥]?{_DIGITS}(?P<unit>[^\d\s.,]\D{{0,7}})")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|\d\d?:\d\d(:\d\d)?"
    r"|(19|20)\d\d[-/](0[1-9]|1[0-2])|\d{8}T\d{4,6}Z?|\d\d?\.?[- ][a-z]{3,9}\.?[- ,]+\d{2,4}"
    rf"|[a-z]{{3,9}}\.? \d\d?(st|nd|rd|th)?,? \d{{4}}|{_MONTH}[- ](\d\d)?\d\d|\d\d?[- ]{_MONTH})"
    r"([T ,].*)?",
    re.IGNORECASE,
)
_DURATION = re.compile(r"\d\d?:[0-5]\d:[0-5]\d")
# People and spreadsheets write these for an unknown number, and file readers leave them as text.
_PLACEHOLDER = re.compile(r"\W*|#.*|n[./]?a\.?|nan|null|none|missing|unknown", re.IGNORECASE)
# "16 GB" and "32 GB" may well be categories, as may "1", "2" and "3+". Dozens of them are not.
_FEW_LEVELS = 12


def misread_as_text(values: Sequence[object]) -> tuple[str, str] | None:
    """If most of these distinct texts are "dates" or "numbers", return which, and an example."""
    texts = [t.decode(errors="replace") if isinstance(t, bytes) else str(t) for t in values]
    sample = texts[:: max(1, len(texts) // 2000)]
    sample = [text for text in sample if not _PLACEHOLDER.fullmatch(text.strip())]
    tests: dict[str, Callable[[str], object]] = {"dates": _is_date}
    tests |= {} if _are_levels(sample) else {"numbers": _NUMBER.fullmatch}
    for kind, test in tests.items():
        alike = [text for text in sample if test(text.strip())]
        if alike and 2 * len(alike) >= len(sample):
            strays = (text for text in texts if kind == "numbers" and not test(text.strip()))
            untidy = (text for text in alike if not re.fullmatch(r"-?\d+\.?\d*", text))
            return kind, next(strays, next(untidy, alike[0]))
    measured = [found for text in sample if (found := _WITH_UNIT.fullmatch(text.strip()))]
    for unit, count in Counter(found["unit"] for found in measured).most_common(1):
        if count > _FEW_LEVELS and 2 * count > len(sample) and unit != "th":
            return "numbers", next(found[0] for found in measured if found["unit"] == unit)
    return None


def first_non_number(values: Sequence[object]) -> object:
    """Return the value that an error should show for a column that ought to hold numbers."""
    is_text = (value for value in values if not _NUMBER.fullmatch(str(value).strip()))
    return (misread_as_text(values) or ("", next(is_text, values[0])))[1]


def _is_date(text: str) -> bool:
    """The pattern keeps out what a parser would take too readily, such as "7" or "May"."""
    if not _DATE.fullmatch(text):
        return False
    if _DURATION.fullmatch(text):
        return True
    from dateutil import parser

    try:
        parser.parse(text, ignoretz=True)
    except (ValueError, OverflowError):
        return False
    return True


def _are_levels(texts: list[str]) -> bool:
    """Return whether the texts are few and one is no number, so that no conversion would help."""
    return len(texts) <= _FEW_LEVELS and not all(_NUMBER.fullmatch(t.strip()) for t in texts)
