"""Where a study finds its clips."""

import dataclasses

from prh_jax.settings.common import ANY_SEED, setting


@dataclasses.dataclass
class VideoData:
    """Where the clips come from, and which are held out. docs/video.md has the details.

    Attributes:
        source: "moving_mnist", "hmdb51", or "video" for any folder of videos.
        path: The file or folder. Moving MNIST is generated without one.
        data_dir: Where decoded video and downloads are kept. Empty: TFDS's data directory.
        held_out_fraction: The share of the clips that no model trains on.
        split_seed: Chooses those clips, and the gallery among them.
        num_clips: How many Moving MNIST clips to generate.
        download: Whether Moving MNIST without a path means the canonical file.
        splits: HMDB51's folder of official split lists.
        split: Which of those three lists to use.
        frame_size: The height and width at which the encoders see a frame.
        look: "colour"; "grey"; or "no_layout", which takes out of each frame the broad layout of
            its colours and brightness, and leaves its edges.

    Example:
        >>> VideoData(source="video", path="my_clips/").held_out_fraction
        0.2
    """

    source: str = setting("moving_mnist", among=("moving_mnist", "hmdb51", "video"))
    path: str = ""
    data_dir: str = ""
    held_out_fraction: float = setting(0.2, above=0, below=1)
    split_seed: int = setting(0, least=0, most=ANY_SEED)
    num_clips: int = setting(5000, least=8, most=10**6)
    download: bool = False
    splits: str = ""
    split: int = setting(1, among=(1, 2, 3))
    frame_size: int = setting(64, among=(32, 64))
    look: str = setting("colour", among=("colour", "grey", "no_layout"))
