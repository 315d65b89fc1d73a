"""Data sets on the Hugging Face hub, listed and fetched through its client's own cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from srr1_jax.errors import UserError, one_line

PREFIX = "hf://"


@dataclass(frozen=True)
class HubFile:
    repository: str
    commit: str
    name: str
    blob: str

    def digest(self) -> str:
        """Git's hash of the content, which the listing gives without a download."""
        return self.blob

    def fetch(self) -> Path:
        from huggingface_hub import hf_hub_download

        with _explained(f"{PREFIX}datasets/{self.repository}/{self.name}"):
            return Path(
                hf_hub_download(self.repository, self.name, repo_type="dataset", revision=self.commit)
            )


def hub_files(source: str) -> list[HubFile]:
    """The files that a path, a folder or a glob names, in order of name."""
    from huggingface_hub import parse_hf_uri

    with _explained(source):
        address = parse_hf_uri(source)
        if address.type != "dataset":
            raise UserError(f"{source}: expected {PREFIX}datasets/OWNER/REPO/PATH")
        listing = _listing(address.id, address.revision)
    pattern = Path(address.path_in_repo).parts
    files = [file for file in listing if _matches(Path(file.name).parts, pattern)]
    if not files:
        top = sorted({file.name.split("/")[0] for file in listing if not file.name.startswith(".")})
        raise UserError(f"{source}: no such file in the data set, which has {', '.join(top[:12])}")
    return files


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """As in a shell, `*` stays within one name and `**` spans folders. A folder matches all below it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


@cache  # so that a run's fingerprint and its rows come from one commit
def _listing(repository: str, revision: str | None) -> list[HubFile]:
    import huggingface_hub as hub
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    commit = hub.resolve_revision(repository, repo_type="dataset", revision=revision).resolved
    try:
        tree = hub.get_cached_repo_tree(repository, repo_type="dataset", revision=commit)
    except CachedRepoTreeNotFoundError:
        # Only a snapshot leaves its listing in the cache for offline use, so take one of a tiny file.
        hub.snapshot_download(
            repository, repo_type="dataset", revision=commit, allow_patterns=".gitattributes"
        )
        tree = hub.get_cached_repo_tree(repository, repo_type="dataset", revision=commit)
    files = (HubFile(repository, commit, entry.path, entry.blob_id) for entry in tree)
    return sorted(files, key=lambda file: file.name)


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client's errors and its HTTP library's share no narrower base
        cause = one_line(error)[:300]
        raise UserError(
            f"{source} cannot be fetched; check the name, run once online, or give a local file. "
            f"{type(error).__name__}: {cause}"
        ) from error
