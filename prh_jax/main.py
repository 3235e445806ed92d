"""Runs one study and writes its tables and report.html.

python -m prh_jax.main --config=tictactoe[:VARIANT] [--config.FIELD=VALUE ...] [--workdir=DIR]
"""

import gc

from absl import flags, logging

from prh_jax import cli
from prh_jax.backend import interrupt, process
from prh_jax.studies.model_features.config import FeaturesConfig

_ADDRESS = flags.DEFINE_string("coordinator_address", None, "HOST:PORT of process 0 in a cluster.")
_SIZE = flags.DEFINE_integer("num_processes", None, "How many processes the cluster has.")
_RANK = flags.DEFINE_integer("process_id", None, "This process's number, from 0.")
_DETECT = flags.DEFINE_bool("auto_cluster", False, "Take those three from a TPU pod or Slurm.")


def main(request: cli.Request) -> None:
    interrupt.exit_on_ctrl_c()
    config = request.config
    process.tune()
    # This comes before `runtime.start`, at which JAX takes its memory.
    if isinstance(config, FeaturesConfig):
        process.leave_room_for_torch()
    # JAX takes seconds to import, which --help and a mistyped flag should not wait for.
    from prh_jax import studies
    from prh_jax.backend import runtime

    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(logging.ERROR)
    runtime.start(config.quick_compile, _ADDRESS.value, _SIZE.value, _RANK.value, _DETECT.value)
    studies.run(config, request.workdir)
    gc.freeze()  # Otherwise the exit waits for one last search for cycles.


if __name__ == "__main__":
    cli.run(main)
