"""Figures as small PNGs, quickly.

Half of the time of a drawing goes into glyphs, and most labels are the same as in the last picture.
"""

import io
import math
import warnings
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from PIL import Image

_DOTS_PER_INCH = 130
_MARGIN = 4  # Pixels around a label, for glyphs that reach beyond its box.


def png(figure: Figure) -> bytes:
    figure.set_dpi(_DOTS_PER_INCH)
    renderer = _LabelKeeper(round(figure.bbox.width), round(figure.bbox.height), _DOTS_PER_INCH)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A page has the browser's fonts for those.
        figure.draw(renderer)
    image = Image.fromarray(np.asarray(renderer.buffer_rgba())).convert("RGB")
    with io.BytesIO() as file:
        image.quantize(256, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE).save(file, "png")
        return file.getvalue()


class _LabelKeeper(RendererAgg):
    def get_text_width_height_descent(self, s: str, prop: FontProperties, ismath: Any) -> Any:
        return _extent(s, prop.copy(), ismath)

    def draw_text(
        self,
        gc: Any,
        x: float,
        y: float,
        s: str,
        prop: Any,
        angle: float,
        ismath: Any = False,
        mtext: Any = None,
    ) -> None:
        if angle or ismath:
            super().draw_text(gc, x, y, s, prop, angle, ismath, mtext)
            return
        pixels, below = _label(s, prop.copy(), tuple(gc.get_rgb()))
        self.draw_image(gc, round(x) - _MARGIN, round(self.height - y) - below, pixels)


@lru_cache(maxsize=4096)
def _extent(text: str, font: FontProperties, ismath: Any) -> tuple[float, float, float]:
    return RendererAgg(1, 1, _DOTS_PER_INCH).get_text_width_height_descent(text, font, ismath)


@lru_cache(maxsize=512)
def _label(text: str, font: FontProperties, colour: Any) -> tuple[np.ndarray, int]:
    """The text's pixels, bottom row first, and how many rows of them lie below its baseline."""
    width, height, descent = (math.ceil(length) for length in _extent(text, font, False))
    scratch = RendererAgg(width + 2 * _MARGIN, height + 2 * _MARGIN, _DOTS_PER_INCH)
    pen = scratch.new_gc()
    pen.set_foreground(colour)
    below = descent + _MARGIN
    scratch.draw_text(pen, _MARGIN, scratch.height - below, text, font, 0)
    return np.asarray(scratch.buffer_rgba())[::-1].copy(), below
