"""The generated worlds. Each differs from its parent in one thing."""

import dataclasses

LENGTH = 20  # the frames of every clip


@dataclasses.dataclass(frozen=True)
class Scene:
    """Digits that move in straight lines and bounce off the walls.

    Attributes:
        change: What differs from the parent, in words.
        parent: The name of the world that this one varies.
        objects: How many digits there are.
        speed: How far each moves in a frame, as a share of the room that it has.
        clutter: Whether each clip has its own grey pattern behind the digits.
        scenery: Whether that pattern is instead four broad fields of colour, which hold most of a
            frame's variance, as the setting of a real clip does.
        pan: How far the camera moves over that pattern in a frame, as a share of its room. The
            digits keep their paths within the frame.
        colour: Whether each digit has its own hue, which lasts through the clip.
        lasting: Whether the digits last through the clip, or are drawn anew for every frame.
    """

    change: str
    parent: str = "plain"
    objects: int = 2
    speed: float = 0.1
    clutter: bool = False
    scenery: bool = False
    pan: float = 0.0
    colour: bool = False
    lasting: bool = True


SCENES = {
    "plain": Scene("two white digits on black", parent=""),
    "crowded": Scene("four digits", objects=4),
    "fast": Scene("2.5 times the speed", speed=0.25),
    "cluttered": Scene("a still pattern behind", clutter=True),
    "moving_camera": Scene("the pattern pans", parent="cluttered", clutter=True, pan=0.1),
    "coloured": Scene("each digit keeps a hue", colour=True),
    "changing": Scene("new digits in every frame", lasting=False),
    "scenery": Scene("broad colours behind", parent="cluttered", clutter=True, scenery=True),
}
MOST_OBJECTS = max(scene.objects for scene in SCENES.values())
