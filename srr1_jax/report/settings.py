"""The runs' settings side by side, with the real differences first."""

from collections.abc import Sequence
from typing import NamedTuple

from srr1_jax.config.options import PREFIX
from srr1_jax.report.privacy import public_settings
from srr1_jax.report.runs import SavedRun

# An evaluation records the weights and corpus that it loaded, where a config has what a run began with.
RESOLVED = ("model.path", "retriever.corpus")
NOT_RECORDED, LEFT_OUT = "–", "(left out)"  # noqa: RUF001


class SettingsTables(NamedTuple):
    """Each table has a row for each setting: its name, and then its value in each run."""

    runs: list[list[str]]  # those in which the workdirs differ
    evaluations: list[list[str]]  # those in which an evaluation's folder differs from the others
    rest: list[list[str]]


def settings_tables(runs: Sequence[SavedRun], private: bool) -> SettingsTables:
    workdirs = [run for run in runs if run.is_workdir]
    folders = [run for run in runs if not run.is_workdir]
    shown = [public_settings(run.settings) if private else run.settings for run in runs]
    tables = SettingsTables([], [], [])
    for key in dict.fromkeys(key for run in (*workdirs, *folders) for key in run.settings):
        row = [key] + [
            str(values.get(key, LEFT_OUT if key in run.settings else NOT_RECORDED))
            for run, values in zip(runs, shown, strict=True)
        ]
        if _differs(key, workdirs):
            tables.runs.append(row)
        elif _differs(key, folders if key in RESOLVED else runs):
            tables.evaluations.append(row)
        elif any(key in values for values in shown):
            tables.rest.append(row)
    return tables


def _differs(key: str, runs: Sequence[SavedRun]) -> bool:
    """A setting that an evaluation or an older version did not record is no difference, nor is the workdir.

    An option is recorded only where it is set, so its absence from a config counts.
    """
    is_option = key.startswith(PREFIX)
    values = [run.settings.get(key) for run in runs if key in run.settings or (is_option and run.is_workdir)]
    return key != "workdir" and any(value != values[0] for value in values)
