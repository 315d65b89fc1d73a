"""Putting the page together."""

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib import resources

import jinja2
from etils import epath

from srr1_jax.episode import Record
from srr1_jax.errors import UserError
from srr1_jax.evaluation.compare import join, remarks, run_names
from srr1_jax.evaluation.tables import FOOTNOTE, SEEDS, cells
from srr1_jax.report import privacy
from srr1_jax.report.curves import charts
from srr1_jax.report.episodes import sample_episodes
from srr1_jax.report.runs import SavedRun
from srr1_jax.report.settings import settings_tables
from srr1_jax.report.verdict import overall, verdict
from srr1_jax.system.storage import locate, write_text

EPISODES = 1000
SCRIPTS = ("elements.js", "tables.js", "charts.js", "transcript.js", "episodes.js")
Place = str | os.PathLike[str]


def write_report(
    workdirs: Place | Sequence[Place], output: Place | None = None, *, episodes: int | None = None
) -> epath.Path:
    """Write the page, by default as `report.html` in the first workdir, and return its path.

    It shows whole groups of episodes, as many as fit in `episodes` and at least one. With 0, it holds no
    question, passage, answer or path.
    """
    folders = [locate(path) for path in ([workdirs] if isinstance(workdirs, str | os.PathLike) else workdirs)]
    most = EPISODES if episodes is None else episodes
    if not folders:
        raise UserError("name at least one workdir")
    if most < 0:
        raise UserError(f"the number of episodes must be 0 or more, not {most}")
    path = locate(output) if output else folders[0] / "report.html"
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():  # a slip must not replace a run's file
        raise UserError(f"the output must be a file whose name ends in .html, not {path}")
    names = run_names(folders) if most else privacy.short_names(map(str, folders))
    runs = [SavedRun.read(folder, name) for folder, name in zip(folders, names, strict=True)]
    write_text(path, [_render(runs, most)])
    return path


def _render(runs: Sequence[SavedRun], most: int) -> str:
    evaluations = [run.evaluation for run in runs if run.evaluation]
    comparison, names = join(evaluations), [run.name for run in runs]
    episodes, total = sample_episodes(runs, most) if most else ([], 0)
    if not most:
        comparison = privacy.public_comparison(comparison, evaluations)
    results = [row for row in comparison.rows if "versus" not in row]
    paired = [row for row in comparison.rows if "versus" in row]
    script = "\n".join(map(_asset, SCRIPTS))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(_asset("page.html")).render(
        runs=runs,
        subtitles=[_subtitle(run, private=not most) for run in runs],
        verdicts=[verdict(run) for run in runs],
        results=_table(results, with_run=len(runs) > 1 or bool(paired)),
        paired=_table(paired, with_run=True),
        notes=[*comparison.notes, *remarks(evaluations)],
        footnote=f"{FOOTNOTE} {SEEDS}." if any("seeds" in row for row in comparison.rows) else FOOTNOTE,
        costs=[row for row in overall(results) if row["run"] in names],
        settings=settings_tables(runs, private=not most),
        private=not most,
        total=total,
        data={"runs": names, "charts": charts(runs), "episodes": episodes},
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _table(rows: Sequence[Record], with_run: bool) -> list[list[str]]:
    return cells([{k: v for k, v in row.items() if with_run or k != "run"} for row in rows]) if rows else []


def _subtitle(run: SavedRun, private: bool) -> str:
    settings = privacy.public_settings(run.settings) if private else run.settings
    return " · ".join(str(settings[key]) for key in ("method", "model.path") if settings.get(key))


def _asset(name: str) -> str:
    return (resources.files("srr1_jax.report") / name).read_text(encoding="utf-8")
