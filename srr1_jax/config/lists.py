"""Settings that hold several items, separated by commas."""

import glob
import os

BUILT_IN = "builtin:"
FIRST_EDITION = "@1"  # after a built-in source's name


def split_list(setting: str) -> list[str]:
    """The items of a comma-separated setting. A comma within the name of a file or folder stays in it."""
    pieces, items = setting.split(","), []
    while pieces:
        count = next((n for n in range(len(pieces), 1, -1) if _exists(",".join(pieces[:n]).strip())), 1)
        items.append(",".join(pieces[:count]).strip())
        del pieces[:count]
    return [item for item in items if item]


def names_own_data(setting: str | None) -> bool:
    return any(not source.startswith(BUILT_IN) for source in split_list(setting or ""))


def first_edition(setting: str) -> str:
    """The sources, with each built-in one as version 0.1.0 had it."""
    return ",".join(
        source.removesuffix(FIRST_EDITION) + FIRST_EDITION if source.startswith(BUILT_IN) else source
        for source in split_list(setting)
    )


def _exists(item: str) -> bool:
    """Whether `item` is a path, a glob that matches, or `FILE.py:NAME`."""
    path = os.path.expanduser(item)
    file, _, name = path.rpartition(":")
    is_code = name.isidentifier() and os.path.isfile(file)
    return os.path.exists(path) or is_code or any(glob.iglob(path, recursive=True))
