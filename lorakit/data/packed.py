"""A guard against a small file that unpacks into more than memory or the cache can hold."""

from pathlib import Path

from lorakit.errors import DataError

#: Text packs to a third or a twentieth. A file is refused if it is past both of these.
MAX_RATIO, ALWAYS_ALLOWED_BYTES = 200, 64_000_000


def check_unpacked(path: Path, unpacked: int, packed: int) -> None:
    if unpacked > max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * packed):
        raise DataError(
            f"{path} unpacks to over {ALWAYS_ALLOWED_BYTES // 10**6} MB and {MAX_RATIO} times its size, "
            "which is the limit. If that is meant, save it unpacked, as CSV or JSON Lines."
        )
