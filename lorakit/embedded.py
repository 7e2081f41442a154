"""The files that ship with lorakit: the tiny model, the samples and the course."""

from pathlib import Path

from lorakit.errors import ConfigError

_PACKAGE = Path(__file__).parent
# A checkout keeps them beside the package, a wheel inside it.
ROOT = _PACKAGE / "_files" if (_PACKAGE / "_files").is_dir() else _PACKAGE.parent


def bundled(name: str) -> Path:
    """The path of a model or data file that ships with lorakit, such as `"tiny-decoder"`."""
    data = ROOT / "data"
    if not (data / name).exists():
        known = sorted(path.name for path in data.iterdir() if path.suffix != ".md")
        raise ConfigError(f"lorakit ships nothing named {name!r}. It has: {', '.join(known)}.")
    return data / name
