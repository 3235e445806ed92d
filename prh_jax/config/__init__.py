"""The typed settings of each study. Importing them loads no JAX, so `--help` is quick."""

from prh_jax.config.common import Analysis, Config, Train
from prh_jax.config.compare import CompareConfig
from prh_jax.config.temporal import ConvModel, TemporalConfig, VideoData
from prh_jax.config.tictactoe import (
    ConvergenceConfig,
    GameData,
    Probe,
    TicTacToeConfig,
    TransformerModel,
)

__all__ = [
    "Analysis",
    "CompareConfig",
    "Config",
    "ConvModel",
    "ConvergenceConfig",
    "GameData",
    "Probe",
    "TemporalConfig",
    "TicTacToeConfig",
    "Train",
    "TransformerModel",
    "VideoData",
]
