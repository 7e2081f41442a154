"""Put an export in the place of an earlier one, in a folder that may also hold the user's files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorakit.errors import ConfigError, some
from lorakit.files import read_json, sha256, write_json, writing

#: Lists the files that the last export wrote, so that the next one can tell them from the user's.
MANIFEST = ".lorakit-export.json"
_WEIGHTS = ("adapter_model.*", "*model*.safetensors", "*model*.index.json", "pytorch_*")
#: The files that transformers, PEFT or diffusers would load together with the new export.
LOADED = (
    *_WEIGHTS, "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.*",
    "added_tokens.json", "special_tokens_map.json", "generation_config.json", "*processor_config.json",
)  # fmt: skip


@contextmanager
def replacing_export(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to write to. If that succeeds, its files replace the earlier export's."""
    draft = folder / ".lorakit-draft"
    with writing(folder):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            yield draft
            files = (file for file in draft.rglob("*") if file.is_file())
            written = {file.relative_to(draft).as_posix(): _stamp(file) for file in files}
            write_json(draft / MANIFEST, written)
            for file in _leftovers(folder, set(written)):
                file.unlink()
            for name in (*written, MANIFEST):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(folder / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _leftovers(folder: Path, written: set[str]) -> list[Path]:
    """The earlier export's files that the new one doesn't replace. Any that may be the user's is refused."""
    earlier: dict[str, object] = {}
    if (folder / MANIFEST).exists():
        earlier = read_json(folder / MANIFEST)
    elif any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        earlier = {file.name: None for pattern in LOADED for file in folder.glob(pattern)}
    left = [
        name
        for name in sorted(earlier.keys() - written)
        if (folder / name).is_file() and (folder / name).parent.resolve().is_relative_to(folder.resolve())
    ]
    if unsure := [name for name in left if _stamp(folder / name) != earlier[name]]:
        raise ConfigError(
            f"{folder} has {some(unsure)} from an earlier model, which would be loaded with this export, and "
            "which may be your own work. Delete or move them, or pick another folder."
        )
    return [folder / name for name in left]


def _stamp(file: Path) -> int | str:
    """Tells whether a file was edited. Weights take long to hash, so they count by their size."""
    return file.stat().st_size if file.suffix == ".safetensors" else sha256(file)
