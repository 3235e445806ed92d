"""Generates a scene's clips, and the ground truth about each frame.

Every scene makes the same random draws and uses those that it needs, so clip c of two worlds
differs only as their scenes do.
"""

import dataclasses

import numpy as np
import scipy
from jaxtyping import Float, Int, UInt8
from matplotlib.colors import hsv_to_rgb
from numpy.lib.stride_tricks import sliding_window_view

from prh_jax import array_bytes
from prh_jax.studies.video_clips import clips, digits
from prh_jax.studies.video_clips.clips import Clips
from prh_jax.studies.video_worlds.config import WorldData
from prh_jax.studies.video_worlds.scenes import LENGTH, MOST_OBJECTS, Scene

_BLOTCHES = 12  # random shades along each side of a background, which is 1.5 frames wide
_BRIGHTEST_CLUTTER, _BRIGHTEST_SCENERY = 128, 200
_CELLS = 4  # along each side of the grids that describe position and background


@dataclasses.dataclass(frozen=True)
class Film:
    """A world's clips, and what a probe may be asked of frame t of clip c.

    Attributes:
        classes: Each digit's class.
        places: Each digit's row and column, from 0 to 1.
        hues: Each digit's red, green and blue, if the world is in colour.
        backgrounds: The mean of the pattern in each cell of a grid, if the world has one.
    """

    clips: Clips
    classes: Int[np.ndarray, "clips time objects"]
    places: Float[np.ndarray, "clips time objects 2"]
    hues: Float[np.ndarray, "clips objects 3"] | None
    backgrounds: Float[np.ndarray, "clips time cells"] | None

    def facts(self, clip: Int[np.ndarray, " n"], time: Int[np.ndarray, " n"]) -> dict:
        """[n, d] probe targets by name. A frame's digits have no order, so each sums over them.

        Velocity is the digits' mean displacement to the next frame.
        """
        here = self.places[clip, time]
        grid = np.indices((_CELLS, _CELLS)).reshape(2, -1).T
        apart = np.square((_CELLS - 1) * here[:, :, None] - grid).sum(axis=-1)
        facts = {
            "identity": np.eye(self.classes.max() + 1)[self.classes[clip, time]].sum(axis=1),
            "position": np.exp(-apart / 2).sum(axis=1),
            "velocity": (self.places[clip, time + 1] - here).mean(axis=1),
        }
        if self.backgrounds is not None:
            facts["background"] = self.backgrounds[clip, time]
        if self.hues is not None:
            facts["colour"] = self.hues[clip].sum(axis=1)
        return facts


def read_digits(data: WorldData) -> digits.Digits:
    """The digit images at the frames' scale, and their classes."""
    images, classes = digits.read_mnist(data.path) if data.path else digits.stand_ins()
    factor = clips.SIZE // data.frame_size
    blocks = images.reshape(len(images), digits.SIZE // factor, factor, -1, factor)
    return blocks.mean(axis=(2, 4)).round().astype(np.uint8), classes


def paths(rng: np.random.Generator, count: int, things: int, speed: float) -> np.ndarray:
    """[count, time, things, 2] places in the unit square, of things that bounce off its sides."""
    start, angle = rng.random((count, 1, things, 2)), rng.uniform(0, 2 * np.pi, (count, 1, things))
    velocity = speed * np.stack([np.sin(angle), np.cos(angle)], axis=-1)
    unbounded = start + velocity * np.arange(LENGTH)[:, None, None]
    return 1 - np.abs(1 - unbounded % 2)


def _backdrops(rng: np.random.Generator, count: int, size: int, pan: float) -> np.ndarray:
    """[count, time, size, size] backgrounds: a window that pans over each clip's random pattern."""
    blotches = rng.uniform(0, _BRIGHTEST_CLUTTER, (count, _BLOTCHES, _BLOTCHES)).astype(np.float32)
    enlarge = scipy.ndimage.zoom(np.eye(_BLOTCHES), (1.5 * size / _BLOTCHES, 1), order=1)
    patterns = (enlarge @ blotches @ enlarge.T).astype(np.uint8)
    corners = (size // 2 * paths(rng, count, 1, pan)[:, :, 0]).round().astype(int)
    views = sliding_window_view(patterns, (size, size), axis=(1, 2))
    return views[np.arange(count)[:, None], corners[..., 0], corners[..., 1]]


def _sceneries(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """[count, time, size, size, 3] backgrounds that blend a random colour from each corner."""
    corners = rng.uniform(0, _BRIGHTEST_SCENERY, (count, 3, 2, 2)).astype(np.float32)
    blend = np.linspace([1, 0], [0, 1], size, dtype=np.float32)
    stills = np.moveaxis(blend @ corners @ blend.T, 1, -1).astype(np.uint8)
    return np.broadcast_to(stills[:, None], (count, LENGTH, size, size, 3))


def _paint(
    frames: UInt8[np.ndarray, "clips size size 3"],
    sprites: UInt8[np.ndarray, "clips side side"],
    places: Float[np.ndarray, "clips 2"],
    hues: Float[np.ndarray, "clips 3"],
) -> None:
    """Lays one digit over each frame. A pixel keeps the brighter of the two."""
    side = sprites.shape[1]
    rows, columns = ((frames.shape[1] - side) * places).round().astype(int).T
    windows = sliding_window_view(frames, (side, side), axis=(1, 2), writeable=True)
    where = np.arange(len(frames)), rows, columns
    ink = (sprites[:, None] * hues[:, :, None, None]).astype(np.uint8)
    windows[where] = np.maximum(windows[where], ink)


def shoot(scene: Scene, images: np.ndarray, classes: np.ndarray, data: WorldData) -> Film:
    count, size, rng = data.num_clips, data.frame_size, np.random.default_rng([data.split_seed, 2])
    held_out = clips.hold_out(np.arange(count), data.held_out_fraction, data.split_seed)
    reserved = clips.hold_out(np.arange(len(images)), data.held_out_fraction, data.split_seed)
    unseen, seen = (
        rng.choice(np.flatnonzero(pool), (count, LENGTH, MOST_OBJECTS))[..., : scene.objects]
        for pool in (reserved, ~reserved)
    )
    chosen = np.where(held_out[:, None, None], unseen, seen)
    chosen = chosen[:, :1].repeat(LENGTH, axis=1) if scene.lasting else chosen
    places = paths(rng, count, MOST_OBJECTS, scene.speed)[:, :, : scene.objects]
    hue = rng.random((count, MOST_OBJECTS))[:, : scene.objects]
    hues = hsv_to_rgb(np.stack(np.broadcast_arrays(hue, float(scene.colour), 1), axis=-1))

    frames, backgrounds = np.zeros((count, LENGTH, size, size, 3), np.uint8), None
    if scene.clutter:
        backdrops = (
            _sceneries(rng, count, size)
            if scene.scenery
            else _backdrops(rng, count, size, scene.pan)[..., None]
        )
        frames[:] = backdrops
        cells = backdrops.reshape(count, LENGTH, _CELLS, size // _CELLS, _CELLS, size // _CELLS, -1)
        backgrounds = cells.mean(axis=(3, 5), dtype=np.float32).reshape(count, LENGTH, -1)
    # Painting one time step at once keeps the temporary arrays to about 1% of the frames.
    for time, digit in np.ndindex(LENGTH, scene.objects):
        sprites = images[chosen[:, time, digit]]
        _paint(frames[:, time], sprites, places[:, time, digit], hues[:, digit].astype(np.float32))
    made = Clips(
        frames=frames.reshape(-1, size, size, 3),
        **clips.of_equal_length(count, LENGTH),
        labels=np.full(count, ""),
        held_out=held_out,
        fingerprint=array_bytes.digest(images, chosen, places, held_out),
    )
    return Film(made, classes[chosen], places, hues if scene.colour else None, backgrounds)
