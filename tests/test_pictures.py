"""A world's drawings, from `pictures.csv` back to the report."""

import numpy as np
import pandas as pd

from prh_jax.reporting.findings import Findings
from prh_jax.studies.game_models import stored_world
from prh_jax.workdir import tables


def test_a_picture_of_more_than_ten_columns_keeps_their_order():
    pixels = pd.DataFrame({"model": "image", "game": 0, "row": 0, "column": range(12)})
    stored = tables.loads(tables.dumps(pixels.assign(shade=np.arange(12) / 16)))
    found = Findings(None, "games", {}, {"world": {}}, {"pictures": stored})
    np.testing.assert_array_equal(stored_world.pictures(found)["image", 0], [np.arange(12) / 16])
