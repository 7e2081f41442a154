"""A pretrained model's files, in its folder or on the hub."""

import shutil
from pathlib import Path
from typing import Any

from lorakit.errors import CheckpointError, ConfigError
from lorakit.weights.pretrained import Pretrained, explaining

#: The hub's answers, by model, revision and file. Asking again would cost each job a round trip.
_answers: dict[tuple[str, str | None, str], Path | None] = {}


class ModelFiles:
    """Looks for one model's files, and downloads those that are on the hub.

    If the hub can't be reached, `find` goes on with what was downloaded before. That may be all that is
    needed, so the failure is an error only in `require` and `require_reached`. It is never remembered.
    """

    def __init__(self, model: Pretrained) -> None:
        self._model = model
        self._failure: BaseException | None = None
        self._is_cut_off = False

    def find(self, name: str) -> Path | None:
        if (folder := Path(self._model.name)).is_dir():
            return folder / name if (folder / name).is_file() else None
        key = (self._model.name, self._model.revision, name)
        if key in _answers and ((known := _answers[key]) is None or known.exists()):
            return known
        from huggingface_hub import errors, hf_hub_download

        with explaining(f"the weights of {self._model.name!r}"):
            try:
                file = hf_hub_download(key[0], name, revision=key[1], local_files_only=self._is_cut_off)
            except errors.RemoteEntryNotFoundError:
                file = None
            except errors.LocalEntryNotFoundError as error:
                response = getattr(error.__cause__, "response", None)
                if response is None or response.status_code != 404:  # A mirror's word for "no such file".
                    self._failure = self._failure or error.__cause__ or error
                    self._is_cut_off = response is None
                    return None
                file = None
        _answers[key] = None if file is None else Path(file)
        return _answers[key]

    def require(self, name: str) -> Path:
        if file := self.find(name):
            return file
        self.require_reached()
        raise CheckpointError(f"{self._model.name} lacks {name}, which its index names. Fetch it again.")

    def require_reached(self) -> None:
        if self._failure is not None:
            reason = str(self._failure).strip().partition("\n")[0].rstrip(".")
            raise ConfigError(
                f"can't reach the hub for the weights of {self._model.name!r}, which aren't on this machine: "
                f"{reason}. Check the connection and try again, or give a folder that has them."
            ) from self._failure


def generation_config(model: Pretrained) -> Any:
    """The settings that the model was published to generate with, or None if it has no such file."""
    from transformers import GenerationConfig

    if (file := ModelFiles(model).find("generation_config.json")) is None:
        return None
    with explaining(f"the generation settings of {model.name!r}"):
        return GenerationConfig.from_pretrained(file.parent)


def copy_processor_files(model: Pretrained, folder: Path) -> None:
    """The settings for images and sound, without which a server won't start a multimodal model."""
    for name in ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"):
        if file := ModelFiles(model).find(name):
            shutil.copyfile(file, folder / name)
