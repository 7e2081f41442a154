"""Downloads from the Hugging Face Hub. A process asks once for a repository's commit and list of files.

After that, a file is either known to be absent, or in the cache, or downloaded at that commit. So a process
that has been given another's `Snapshots` needs neither the network nor a token for what that one downloaded.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lorakit.errors import ConfigError, first_line

#: How long to wait for the hub's first answer, with a copy of the model in the cache and without one.
_SECONDS_IF_CACHED, _SECONDS = 3, 30
LOG_IN = "log in with `hf auth login` or huggingface_hub.login(), or set HF_TOKEN (on Colab, in Secrets)"
NAME_A_MODEL = (
    "Give a hub name such as 'HuggingFaceTB/SmolLM2-135M', a folder with a config.json, "
    "or lk.bundled('tiny-decoder')."
)


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, and the folder in the hub's cache that its files go to."""

    name: str
    #: The branch, tag or commit that was asked for.
    revision: str
    folder: Path
    #: All files of the commit. It is empty after a `failure`, when only the cached ones are known.
    files: frozenset[str] = frozenset()
    failure: str | None = None

    def find(self, file: str) -> Path | None:
        """The file's path, once it is downloaded, or None if there is no such file."""
        path = self.folder / file
        if file in self.files and not path.is_file():
            self._download(file)
        return path if path.is_file() else None

    def raise_if_failed(self) -> None:
        """Call it when the cache lacks something. The next `snapshot` then asks the hub again."""
        if self.failure:
            _known.pop((self.name, self.revision), None)
            raise ConfigError(self.failure)

    def _download(self, file: str) -> None:
        from huggingface_hub import hf_hub_download

        commit, repository = self.folder.name, self.folder.parents[1]
        try:
            hf_hub_download(self.name, file, revision=commit, cache_dir=repository.parent)
        except Exception as error:
            raise ConfigError(_explained(error, self.name, self.revision)) from error
        if self.revision != commit:  # Offline, lorakit and other libraries find the commit by this file.
            with suppress(OSError):
                (reference := repository / "refs" / self.revision).parent.mkdir(parents=True, exist_ok=True)
                if not reference.is_file() or reference.read_text() != commit:
                    reference.write_text(commit)


_known: dict[tuple[str, str], Snapshot] = {}


def snapshot(name: str, revision: str | None) -> Snapshot:
    """What the revision was when this process first asked, or the cached copy if the hub didn't answer."""
    key = (name, revision or "main")
    if key not in _known:
        _known[key] = _resolve(*key)
    return _known[key]


def forget(name: str) -> None:
    """Ask the hub again for this repository, which has a new commit."""
    for key in [key for key in _known if key[0] == name]:
        del _known[key]


def status_of(error: BaseException) -> int | None:
    """The HTTP status that the hub answered with, if it did."""
    return getattr(getattr(error, "response", None), "status_code", None)


class Snapshots:
    """Stands for all the snapshots that this process knows. A process that unpickles it takes them over."""

    def __reduce__(self) -> Any:
        return _adopt, (list(_known.values()),)


def _adopt(snapshots: list[Snapshot]) -> Snapshots:
    for each in snapshots:
        if each.folder.is_dir():
            _known[each.name, each.revision] = each
        elif not each.failure:  # On a machine with another disk, the same commit goes to that one's cache.
            folder = _repository_folder(each.name) / "snapshots" / each.folder.name
            _known[each.name, each.revision] = replace(each, folder=folder)
    return Snapshots()


def _resolve(name: str, revision: str) -> Snapshot:
    from huggingface_hub import HfApi

    repository = _repository_folder(name)
    reference = repository / "refs" / revision
    cached = repository / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    try:  # Unlike a download, this request isn't retried for half a minute.
        timeout = _SECONDS_IF_CACHED if cached.is_dir() else _SECONDS
        info = HfApi().model_info(name, revision=revision, timeout=timeout)
    except Exception as error:
        if not cached.is_dir():
            raise ConfigError(_explained(error, name, revision)) from error
        return Snapshot(name, revision, cached, failure=_explained(error, name, revision))
    files = frozenset(file.rfilename for file in info.siblings or ())
    return Snapshot(name, revision, repository / "snapshots" / str(info.sha), files)


def _repository_folder(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().absolute() / "--".join(["models", *name.split("/")])


def _explained(error: BaseException, name: str, revision: str) -> str:
    from huggingface_hub import constants, errors, get_token

    if isinstance(error, errors.LocalEntryNotFoundError):  # It only says that the cache didn't help.
        error = error.__cause__ or error
    start, page = f"can't load the model {name!r}", f"{constants.ENDPOINT}/{name}"
    if isinstance(error, errors.GatedRepoError):
        if get_token():
            return (
                f"{start}: it is gated, and your token has no access. Ask for access at {page}, or {LOG_IN}."
            )
        return f"{start}: it is gated, and you aren't logged in. Ask for access at {page}, and {LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{start}: it has no revision {revision!r}. Its branches and commits are listed at {page}."
    if isinstance(error, errors.HFValidationError):
        return f"{start}: there is no such folder. {NAME_A_MODEL}"
    if status_of(error) in (401, 403, 404):
        found = "the hub has no such model, or it is private"
        return f"{start}: {found}. {NAME_A_MODEL} For a private model, {LOG_IN}."
    reason = first_line(error)
    if isinstance(error, OSError) and error.filename:
        return f"{start}: {reason}. Free some space there, or set HF_HOME to another folder."
    return (
        f"can't reach the hub for the files of {name!r} that aren't on this machine: {reason}. "
        "Check the connection and try again, or give a folder that has them."
    )
