"""The typed settings of each study. Importing them loads no JAX, so `--help` is quick."""

from prh_jax.settings.common import Analysis, Config, Train
from prh_jax.studies.compare.config import CompareConfig
from prh_jax.studies.games.config import (
    ConvergenceConfig,
    GameData,
    GamesConfig,
    Probe,
    TicTacToeConfig,
    TransformerModel,
)
from prh_jax.studies.games.ladder.config import EncodingsConfig
from prh_jax.studies.survey.config import SurveyConfig
from prh_jax.studies.video.config import ConvModel, TemporalConfig, VideoData
from prh_jax.studies.video.worlds.config import VideoWorldsConfig, WorldData

__all__ = [
    "Analysis",
    "CompareConfig",
    "Config",
    "ConvModel",
    "ConvergenceConfig",
    "EncodingsConfig",
    "GameData",
    "GamesConfig",
    "Probe",
    "SurveyConfig",
    "TemporalConfig",
    "TicTacToeConfig",
    "Train",
    "TransformerModel",
    "VideoData",
    "VideoWorldsConfig",
    "WorldData",
]
