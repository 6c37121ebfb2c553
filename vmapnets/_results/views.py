"""Short text and HTML views: a heading of a line or two, and the top of a table."""

import html
from typing import Any

import numpy as np

from vmapnets._members.record import Record, Roster
from vmapnets._members.state import STATUSES
from vmapnets._results import tables
from vmapnets._results.standings import Standings

SHOWN_ROWS = 5

View = tuple[list[str], Any, int]  # heading, table, and how many rows were left out


def of_study(record: Record) -> View:
    roster, status = record.roster, record.state.status
    if not len(roster):
        return ["Study of no members"], None, 0
    counts = np.bincount(status, minlength=len(STATUSES))
    ends = ", ".join(f"{n:,} {name}" for name, n in zip(STATUSES, counts, strict=True) if n)
    summary = tables.summary_table(record, Standings.of(record, None, warn=False))
    problems = list(tables.problem_columns(roster))
    if problems:
        summary = summary.drop_duplicates(problems)
    part = next(
        (p for p in ("test_", "val_") if summary.filter(regex=f"^{p}").notna().any(axis=None)),
        "train_",
    )
    scores = [
        c
        for c in summary
        if c.startswith(part) and c[len(part) :] != "loss" and not c.endswith("_std")
    ]
    heading = [f"Study of {plural(len(roster), 'member')} ({_extent(roster)}): {ends}"]
    heading.append(
        f"Best for each {' and '.join(problems)}:" if problems else "Best configurations:"
    )
    shown = summary[["config", *problems, *_varied(roster), *scores]]
    return heading, shown.head(SHOWN_ROWS), max(0, len(shown) - SHOWN_ROWS)


def of_ensemble(roster: Roster, shares: np.ndarray) -> View:
    problems, fields = tables.problem_columns(roster), tables.field_columns(roster)
    table = tables.frame(
        problems | {n: fields[n] for n in _varied(roster)} | {"nets": 1, "weight": shares}
    )
    groups = table.groupby(list(table.columns[:-2]), sort=False, dropna=False, as_index=False).sum()
    shown = groups if problems else groups.sort_values("weight", ascending=False, kind="stable")
    heading = [f"Ensemble of {plural(len(roster), 'network')} ({_extent(roster)})"]
    return heading, shown.head(SHOWN_ROWS), max(0, len(shown) - SHOWN_ROWS)


def as_text(heading: list[str], table: Any, more: int) -> str:
    lines = [*heading, *([] if table is None else [table.map(_cell).to_string(index=False)])]
    return "\n".join(lines + [f"... and {more:,} more"] * bool(more))


def as_html(heading: list[str], table: Any, more: int) -> str:
    title, *notes = map(html.escape, heading)
    body = "" if table is None else table.map(_cell).to_html(index=False, escape=True, border=0)
    tail = f"<p>… and {more:,} more</p>" if more else ""
    # The two classes keep a notebook from reading dollar signs in users' text as mathematics.
    top = "<br>".join([f"<b>{title}</b>", *notes])
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{top}</p>{body}{tail}</div>'


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _cell(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 120 else text[:119] + "…"


def _extent(roster: Roster) -> str:
    counts = {
        noun: len(np.unique(roster.members[noun])) for noun in ("config", "key", "target", "fold")
    }
    parts = [plural(counts.pop("config"), "configuration")]
    parts += [plural(count, noun) for noun, count in counts.items() if count > 1]
    return ", ".join([roster.schema.targets.task, *parts])


def _varied(roster: Roster) -> list[str]:
    rows = roster.members["settings"]
    codes = roster.settings.codes.items()
    return [n for n, c in codes if n == "hidden" or (n != "seed" and np.ptp(c[rows]) > 0)]
