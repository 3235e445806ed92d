"""A workdir that several hosts use must look the same from all of them."""

import uuid

import jax
from etils import epath

from prh_jax.backend import cluster
from prh_jax.errors import require


def require_shared(folder: epath.Path) -> None:
    """Raises unless every process sees what process 0 writes there. All must call it together."""
    if jax.process_count() == 1:
        return

    def mark() -> str:
        name = f".shared-{uuid.uuid4().hex}"
        (folder / name).write_bytes(b"")
        return name

    marker = folder / cluster.from_leader(mark)
    unseen = cluster.any_process(not marker.exists())
    cluster.from_leader(marker.unlink)
    require(
        not unseen,
        f"The processes do not all see the same {folder}; give them one --workdir on a shared "
        "disk or in a bucket.",
    )
