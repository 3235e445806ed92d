"""Run the Δt study with a video objective of your own. docs/extending.md is the guide."""

from prh_jax.models.convnet import Encoder
from prh_jax.studies.video_clips.batches import Pairs, Sampler
from prh_jax.studies.video_models.objective import Objective
from prh_jax.studies.video_models.registry import register

__all__ = ["Encoder", "Objective", "Pairs", "Sampler", "register"]
