"""Make data/radio-calls: python scripts/make_radio_calls.py [FOLDER]

It needs the speech synthesiser espeak-ng on PATH, and PyAV.
"""

import csv
import io
import subprocess
import sys
from pathlib import Path
from random import Random

import av

LETTERS = ("alpha", "bravo", "charlie", "delta", "echo", "foxtrot")
DIGITS = ("one", "two", "three", "four", "five", "six", "seven", "eight")
VOICES = ("en-us", "en-us+f3", "en-gb", "en-gb+f2")
CLIPS = 40
RATE = 16_000


def write_speech(text: str, voice: str, file: Path) -> None:
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    spoken = subprocess.run(command, check=True, capture_output=True).stdout
    with av.open(io.BytesIO(spoken)) as source, av.open(file, "w") as target:
        stream = target.add_stream("mp3", rate=RATE, layout="mono", bit_rate=24_000)
        for frame in (*source.decode(audio=0), None):
            target.mux(stream.encode(frame))


def main(folder: Path) -> None:
    random = Random(0)
    calls = [f"{letter} {first} {second}" for letter in LETTERS for first in DIGITS for second in DIGITS]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metadata.csv").open("w", newline="") as table:
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(["file_name", "text"])
        for number, call in enumerate(random.sample(calls, CLIPS)):
            text, name = f"{call} over", f"{number:02d}.mp3"
            write_speech(text, random.choice(VOICES), folder / name)
            writer.writerow([name, text])


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "data" / "radio-calls")
