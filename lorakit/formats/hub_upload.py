"""An export's folder, uploaded to a repository on the Hugging Face Hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from lorakit.errors import CheckpointError, ConfigError, first_line
from lorakit.formats.export_folder import LOADED, MANIFEST
from lorakit.formats.loading_code import HERE
from lorakit.formats.model_card import is_generated_card
from lorakit.formats.peft_format import CONFIG_FILE
from lorakit.models.hub import LOG_IN, forget, status_of

_MODEL_CONFIGS = {"config.json", "model_index.json"}


def require_login(repo: object) -> None:
    """Check what can be checked before the export, which may take long."""
    from huggingface_hub import get_token

    if not isinstance(repo, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo):
        raise ConfigError(f"repo must be a name such as 'you/my-adapter', not {repo!r:.80}.")
    if not get_token():
        raise ConfigError(f"push_to_hub needs a token with write access. First {LOG_IN}.")


def upload(folder: Path, repo: str, *, private: bool, base: str) -> str:
    """Upload the export in place of an earlier one, and return the URL. This edits the folder's files."""
    from huggingface_hub import HfApi

    api, card = HfApi(), folder / "README.md"
    _remove_local_paths(folder, base)
    with _explaining_failure(repo):
        url = api.create_repo(repo, private=private, exist_ok=True)
        repo, info = url.repo_id, api.model_info(url.repo_id)
        there = {file.rfilename for file in info.siblings or ()}
        if private and not info.private:
            raise ConfigError(f"{repo} exists and is public. Pass private=False, or pick another name.")
        _require_same_kind(folder, repo, there)
        if card.exists() and card.name in there:
            theirs = api.hf_hub_download(repo, card.name, revision=info.sha, cache_dir=folder / ".cache")
            if not is_generated_card(Path(theirs)):
                print(f"{repo} has a README.md that lorakit didn't write, which stays as it is.")
                card.unlink()
        if card.exists():
            card.write_text(card.read_text("utf-8").replace(HERE, json.dumps(repo)), "utf-8")
        api.upload_folder(
            repo_id=repo,
            folder_path=folder,
            commit_message="Upload an export from lorakit",
            ignore_patterns=[MANIFEST, ".cache/*"],
            # An earlier export's tokenizer or shards would be loaded together with this one.
            delete_patterns=list(LOADED) if (folder / MANIFEST).exists() else None,
        )
    forget(repo)
    return str(url)


def _require_same_kind(folder: Path, repo: str, there: set[str]) -> None:
    """transformers loads an adapter on top of any model that is in the same repository."""
    if (folder / CONFIG_FILE).exists() and there & _MODEL_CONFIGS:
        raise ConfigError(f"{repo} holds a model, and this export is an adapter. Pick another name.")
    if CONFIG_FILE in there and any((folder / name).exists() for name in _MODEL_CONFIGS):
        raise ConfigError(f"{repo} holds an adapter, and this export is a whole model. Pick another name.")


def _remove_local_paths(folder: Path, base: str) -> None:
    """Configs record where a model or a tokenizer was loaded from. A path keeps only its last part."""

    def cleaned(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: cleaned(inner, name) for name, inner in value.items()}
        is_path = isinstance(value, str) and key.endswith(("_path", "_file", "_dir")) and value != base
        return PurePath(value).name if is_path and "/" in value else value

    for file in [*folder.rglob("*config*.json"), *folder.glob("model_index.json")]:
        settings = json.loads(file.read_bytes())
        if (shared := cleaned(settings, "")) != settings:
            file.write_text(json.dumps(shared, indent=2) + "\n", "utf-8")


@contextmanager
def _explaining_failure(repo: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        if status_of(error) in (401, 403):
            raise ConfigError(
                f"your token can't write to {repo}. Check the owner's name. To use another token, one with "
                f"write access, {LOG_IN}."
            ) from error
        raise CheckpointError(f"can't upload to {repo}: {first_line(error)}. Try again.") from error
