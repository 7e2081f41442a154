"""Many rectangles as one artist, each with the words that a page shows on hover."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.collections import PolyCollection
from matplotlib.transforms import Transform


class Box(NamedTuple):
    """The first line of `tip` names the thing. A click picks it, if a control of the view has that option."""

    left: float
    top: float
    width: float
    height: float
    colour: str
    tip: str = ""


class Boxes(Artist):
    zorder = 1

    def __init__(self, boxes: Sequence[Box], transform: Transform) -> None:
        super().__init__()
        self.boxes = list(boxes)
        self.set_transform(transform)

    def draw(self, renderer: Any) -> None:
        if not self.boxes:
            return
        left, top, width, height = np.array([box[:4] for box in self.boxes], float).T
        xs, ys = np.array([left, left + width, left + width, left]), np.array([top, top, *[top + height] * 2])
        corners = np.stack([xs.T, ys.T], axis=-1)
        if hasattr(renderer, "draw_boxes"):
            pixels = self.get_transform().transform(corners.reshape(-1, 2)).reshape(corners.shape)
            renderer.draw_boxes(pixels.min(1), pixels.max(1), self.boxes)
            return
        colours = [box.colour for box in self.boxes]
        shapes = PolyCollection(list(corners), facecolors=colours, linewidths=0)
        shapes.set(transform=self.get_transform(), figure=self.figure)
        shapes.draw(renderer)
