"""The typed settings of each study. Importing them loads no JAX, so `--help` is quick."""

from prh_jax.settings.common import Analysis, Config, Train
from prh_jax.studies.compare.config import CompareConfig
from prh_jax.studies.convergence.config import ConvergenceConfig
from prh_jax.studies.encodings.config import EncodingsConfig
from prh_jax.studies.game_models.config import GameData, Probe, TransformerModel
from prh_jax.studies.games.config import GamesConfig, TicTacToeConfig
from prh_jax.studies.survey.config import SurveyConfig
from prh_jax.studies.trajectory.config import TrajectoryConfig
from prh_jax.studies.video.config import TemporalConfig
from prh_jax.studies.video_clips.config import VideoData
from prh_jax.studies.video_models.config import ConvModel
from prh_jax.studies.video_worlds.config import VideoWorldsConfig, WorldData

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
    "TrajectoryConfig",
    "TransformerModel",
    "VideoData",
    "VideoWorldsConfig",
    "WorldData",
]
