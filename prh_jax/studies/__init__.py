"""The studies. Each folder holds one: its config, its data, its run and its report."""

from etils import epath

from prh_jax.settings import loading
from prh_jax.settings.common import Config
from prh_jax.studies import catalogue
from prh_jax.studies.result import Result

__all__ = ["Result", "run"]


def run(config: Config, workdir: epath.PathLike) -> Result:
    """Runs or resumes the study that `config` describes, and writes its tables and report.

    Args:
        config: A study's settings, from `prh_jax.config`.
        workdir: The folder for its models and results. It may hold files of your own.

    Returns:
        The finding in words, the headline numbers and the tables.

    Raises:
        UserError: For settings or files that cannot work, with one line that names the cause.

    Example:
        >>> from prh_jax.config import CompareConfig
        >>> run(CompareConfig(a="vit.npz", b="gpt2.npz"), "runs/compare")  # doctest: +SKIP
    """
    if not isinstance(config, Config) or not hasattr(config, "study"):
        raise TypeError(f"{type(config).__name__} is not the config of a study.")
    config = loading.typed(config)
    config.validate()
    return catalogue.runner(config.study).run(config, workdir)
