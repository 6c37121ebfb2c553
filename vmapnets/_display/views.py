"""Shows a Study, an Ensemble or a Plan as text and HTML, and defines `Plan` itself."""

import html
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vmapnets._display import tables
from vmapnets._engines.contract import CPU, Device
from vmapnets._engines.table import runs_on_the_cpu
from vmapnets._model.fitted import FittedModel
from vmapnets._model.roster import Roster
from vmapnets._rules.stopping import STATUSES
from vmapnets._run.planning.planner import Planner
from vmapnets._run.planning.queue import Job, Queue
from vmapnets._run.run_state import RunState
from vmapnets._scoring.ranking import Leaderboard, measures, ranking_score
from vmapnets._settings.mlp import DEFAULTS, LAYER_FIELDS
from vmapnets._state.record import Record
from vmapnets._state.state import State
from vmapnets._util.checks import size_text
from vmapnets._util.grouping import combinations

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_ROWS, _LONGEST_CELL = 5, 120


class View(NamedTuple):
    """What `repr` and a notebook show: a heading of a few lines, and the top of a table."""

    heading: list[str]
    columns: dict[str, list[str]]
    more: int = 0  # the number of rows that are left out


def of_study(record: Record) -> View:
    roster = record.roster
    if not len(roster):
        return View(["Study of no members"], {})
    counts = np.bincount(record.state.status, minlength=len(STATUSES))
    ends = ", ".join(f"{n:,} {name}" for name, n in zip(STATUSES, counts, strict=True) if n)
    heading = [f"Study of {plural(len(roster), 'member')} ({_extent(roster)}): {ends}"]
    heading += _devices(record.state)

    summary = tables.summary_table(record, Leaderboard.of(record, None, warn=False))
    if problems := list(tables.problem_columns(roster)):
        summary = summary.drop_duplicates(problems)
        heading.append(f"Best for each {' and '.join(problems)}:")
    elif len(summary) > 1:
        heading.append("Best configurations:")
    top = summary.head(_SHOWN_ROWS)
    fields = _with_shape(roster, varied_fields(roster) or _changed_fields(roster))
    columns = {name: cells(top[name]) for name in (*problems, "config", *fields)}
    if "network" in columns:
        columns["network"] = cells(top["network"].fillna("None"))
    columns |= {name: list(map(score_text, top[name])) for name in _ranked_scores(summary, record)}
    if top["failures"].any():
        columns["failures"] = cells(top["failures"])
    return View(heading, columns, len(summary) - len(top))


def of_ensemble(model: FittedModel) -> View:
    roster, shares, calibration = model.roster, model.shares, model.calibration
    first, entry = combinations(roster.problem, roster.members["config"])
    weights = np.bincount(entry, shares)
    top = np.lexsort((-weights, roster.problem[first]))[:_SHOWN_ROWS]
    shown = roster.take(first[top])
    described, fields = tables.problem_columns(shown), tables.field_columns(shown)
    described |= {name: fields[name] for name in _with_shape(roster, _changed_fields(roster))}
    columns = {name: cells(values) for name, values in described.items()}
    columns["nets"] = cells(np.bincount(entry)[top])
    columns["weight"] = [f"{weight:.3f}" for weight in weights[top]]
    heading = f"Ensemble of {plural(len(roster), 'network')} ({_extent(roster)})"
    heading += ", calibrated" if calibration else ""
    return View([heading], columns, len(first) - len(top))


class _Row(NamedTuple):
    engine: str
    device: str
    shape: str
    members: int
    memory: int
    reason: str


class Plan:
    """The jobs that `train` would make, and where each would run. `vn.plan` returns one.

    It is only a forecast, since the workers share one queue as they run.
    """

    def __init__(self, run_state: RunState) -> None:
        planner, workers = run_state.planner, run_state.planner.workers()
        takings = Queue(run_state.jobs(len(workers)), workers).forecast()
        takings.sort(key=lambda taking: workers.index(taking[0]))
        self._rows = [tuple(_row(jobs, worker.device, planner)) for worker, jobs in takings]

    def table(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each job.

        The columns are the job's `engine` and `device`, the `shape` and number of its `members`, an
        estimate of its working `memory` in bytes, and the `reason` why it goes there.
        """
        columns = {name: [row[i] for row in self._rows] for i, name in enumerate(_Row._fields)}
        return tables.frame(columns)

    def _view(self) -> View:
        table = self.table()
        jobs, members = plural(len(table), "job"), int(table["members"].sum())
        heading = [f"Plan of {jobs} for {plural(members, 'member')}"]
        if table.empty:
            return View(heading, {})
        totals = table.groupby(["engine", "device", "reason"], sort=False, as_index=False).agg(
            jobs=("members", "size"), members=("members", "sum"), memory=("memory", "max")
        )
        columns = {name: cells(totals[name]) for name in ("engine", "device")}
        columns |= {name: [f"{n:,}" for n in totals[name]] for name in ("jobs", "members")}
        columns["largest job"] = [size_text(size) for size in totals["memory"]]
        columns["reason"] = cells(totals["reason"])
        return View(heading, columns)

    def __repr__(self) -> str:
        return as_text(*self._view())

    def _repr_html_(self) -> str:
        return as_html(*self._view())


def _row(jobs: list[Job], device: Device, planner: Planner) -> _Row:
    recipes = planner.recipes.take(np.concatenate([job.members for job in jobs]))
    group, architectures = jobs[0].offers[device].group, recipes.architectures
    widths = {architecture.widths for architecture in architectures}
    largest = max(architectures, key=lambda architecture: sum(architecture.widths))
    shape = largest.changed(widths=group.describe(device).padded_to or largest.widths).text
    shape = shape if len(widths) == 1 else f"{len(widths)} shapes up to {shape}"
    memory = sum(job.offers[device].bytes for job in jobs)
    reason = _reason(jobs[0], device, planner)
    return _Row(group.engine, device.name, shape, len(recipes), int(memory), reason)


def _reason(job: Job, device: Device, planner: Planner) -> str:
    """Say why a job goes to this device and engine."""
    reason, first = job.offers[device].group.describe(device).reason, planner.engines[0]
    if device != CPU:
        return "; ".join(filter(None, [reason, *_why_not_others(job, device, planner)]))
    if planner.forced != "auto":
        reason = f"engine={planner.forced!r} was asked for"
    elif refusal := first.refusals(planner.recipes.take(job.members[:1]), CPU)[0]:
        reason = f"the {first.name} engine {refusal}"
    elif planner.devices and len(job.offers) == 1:
        reason = "a thread is done with these sooner than a GPU would be, with any compile counted"
    return f"{reason}; {planner.no_gpu}" if planner.no_gpu else reason


def _why_not_others(job: Job, device: Device, planner: Planner) -> Iterator[str]:
    """Say why each engine that is only for GPUs, and had an earlier claim, leaves the job."""
    for engine in planner.engines:
        if engine.name == job.offers[device].group.engine:
            return
        if not runs_on_the_cpu(engine.name):
            yield planner.why_not(engine, job.members[:1])


def as_text(heading: list[str], columns: dict[str, list[str]], more: int) -> str:
    padded = []
    for name, texts in columns.items():
        width = max(map(len, [name, *texts]))
        align = str.ljust if _is_prose(texts) else str.rjust
        padded.append([align(text, width) for text in (name, *texts)])
    rows = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    return "\n".join([*heading, *rows, *([f"... and {more:,} more"] if more else [])])


def as_html(heading: list[str], columns: dict[str, list[str]], more: int) -> str:
    sides = ["left" if _is_prose(texts) else "right" for texts in columns.values()]

    def row(tag: str, texts: Iterable[str]) -> str:
        parts = (
            f'<{tag} style="text-align: {side}">{html.escape(text)}</{tag}>'
            for side, text in zip(sides, texts, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    title, *notes = map(html.escape, heading)
    parts = ["<p>", "<br>".join([f"<b>{title}</b>", *notes]), "</p>"]
    if columns:
        body = "".join(row("td", texts) for texts in zip(*columns.values(), strict=True))
        parts += ['<table class="dataframe">', f"<thead>{row('th', columns)}</thead>"]
        parts += [f"<tbody>{body}</tbody>", "</table>"]
    if more:
        parts.append(f"<p>… and {more:,} more</p>")
    # The two classes keep a notebook from reading dollar signs in users' text as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cells(values: Iterable[object]) -> list[str]:
    """Return one short line of text for each value."""
    texts = (f"{v:.4g}" if isinstance(v, float) else " ".join(str(v).splitlines()) for v in values)
    return [t if len(t) <= _LONGEST_CELL else t[: _LONGEST_CELL - 1] + "…" for t in texts]


def score_text(value: float, digits: int = 4) -> str:
    """Format a score with trailing zeros, so that a column lines up, and thousands in full."""
    if 10 ** (digits - 1) <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}".rstrip(".")


def varied_fields(roster: Roster) -> list[str]:
    """Return the fields, other than the seed, in which the members differ."""
    is_mlp = ~roster.field("network", bool)
    codes = {name: roster.codes(name) for name in DEFAULTS if name != "seed"}
    codes |= {name: codes[name][is_mlp] for name in LAYER_FIELDS}
    return [name for name, found in codes.items() if (found != found[:1]).any()]


def _changed_fields(roster: Roster) -> list[str]:
    """Return the fields, other than the seed, in which any member differs from the default."""
    values = roster.settings.values
    used = {name: np.unique(roster.codes(name)) for name in DEFAULTS if name != "seed"}
    return [name for name in used if any(values[name][c] != DEFAULTS[name] for c in used[name])]


def shape_fields(roster: Roster) -> list[str]:
    """Return the fields that say what kind of network each member is: "network" or "hidden"."""
    is_custom = roster.field("network", bool)
    return ["network"] * int(is_custom.any()) + ["hidden"] * int(not is_custom.all())


def _with_shape(roster: Roster, fields: list[str]) -> list[str]:
    return list(dict.fromkeys([*shape_fields(roster), *fields]))


def _ranked_scores(summary: "pd.DataFrame", record: Record) -> list[str]:
    """Return the score columns for test rows, else validation rows, else training rows."""
    roster, columns = record.roster, measures(record)
    for part in ("test_", "val_", "train_"):
        names = [name for name in columns if name.startswith(part)]
        # A member's own loss is in standardised units, and does not compare between losses.
        names = [name for name in names if name != f"{part}loss" or ranking_score(roster) == "loss"]
        if summary[names].notna().any(axis=None):
            return names
    return []


def _devices(state: State) -> list[str]:
    """Return a line that says where the members trained last, if any of them has trained."""
    counts = Counter(zip(state.device.tolist(), state.engine.tolist(), strict=True))
    places = [
        f"{device} ({plural(count, 'member')}, {engine} engine)"
        for (device, engine), count in counts.most_common()
        if device
    ]
    return [f"Trained on {' and '.join(places)}"] if places else []


def _extent(roster: Roster) -> str:
    """Return words such as "regression, 4 configurations, 5 folds"."""
    counts = {n: len(np.unique(roster.members[n])) for n in ("config", "key", "target", "fold")}
    parts = [plural(counts.pop("config"), "configuration")]
    parts += [plural(count, noun) for noun, count in counts.items() if count > 1]
    return ", ".join([roster.schema.targets.task, *parts])


def _is_prose(texts: list[str]) -> bool:
    """Return whether to align a column to the left, as suits words and tuples but not numbers."""
    return not any(text.lstrip("-")[:1].isdigit() for text in texts)
