"""Guesses a text's encoding with chardet, also with the version 5 that hosted notebooks have.

That version can't be told which encodings to consider, and is confident only about Unicode and about scripts
other than Latin. Where it isn't, the guess is Windows-1252.
"""

import chardet

from lorakit.compat.versions import release

_SAMPLE_BYTES, _CONFIDENT = 4096, 0.8
# For a name that chardet 5 gives, Python's name of the encoding of Windows for that script.
_IN_WINDOWS = {
    "big5": "big5hkscs",
    "euc-kr": "cp949",
    "gb2312": "gb18030",
    "iso-8859-7": "cp1253",
    "iso-8859-8": "cp1255",
    "shift_jis": "cp932",
    "tis-620": "cp874",
    "utf-16be": "utf-16-be",
    "utf-16le": "utf-16-le",
}


def guess_encoding(sample: bytes, candidates: list[str]) -> str | None:
    """The candidate that fits the sample best, or None if none fits."""
    if release("chardet") >= (7, 8):
        options = {"include_encodings": candidates, "no_match_encoding": None, "compat_names": False}
        return chardet.detect(sample, **options)["encoding"]  # type: ignore[arg-type]
    # It has no confidence in a short sample, and takes seconds for a long one.
    repeated = sample * (1 + _SAMPLE_BYTES // (len(sample) + 1))
    for guess in chardet.detect_all(repeated[:_SAMPLE_BYTES]):
        name = (guess["encoding"] or "").lower().replace("windows-", "cp")
        if (name := _IN_WINDOWS.get(name, name)) in candidates and guess["confidence"] > _CONFIDENT:
            return name
    return "cp1252" if "cp1252" in candidates else None
