"""Draws the report of any finished workdir again. Nothing here reads a model."""

from etils import epath

from prh_jax.reporting import drawing
from prh_jax.studies import catalogue

__all__ = ["draw"]


def draw(workdir: epath.PathLike) -> str:
    """Draws a finished workdir's figures and `report.html`, from its tables alone.

    Args:
        workdir: The folder of a finished run, of this release or an earlier one.

    Returns:
        The finding in words, as the report opens with it.

    Example:
        >>> draw("runs/tictactoe")  # doctest: +SKIP
        'Trained on Tic-Tac-Toe, the text and image transformers play ...'
    """
    return drawing.draw(workdir, lambda found: catalogue.reporter(found.study).build(found))
