"""Two processes with a bucket for a workdir. `test_bucket.py` runs this with no network."""

import collections
import fcntl
import io
import json
import os
import random
import socket
import struct
import sys
import threading

import pandas as pd
import programs
import undrawn
from bucket_emulator import Bucket

SET_FLAGS, UP = 0x8914, 1
STUDY = "--config=tictactoe:smoke", "--config.metrics=cka", "--config.train.checkpoint_every=10"


def start_bucket():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    bucket = Bucket()
    os.environ.update(
        STORAGE_EMULATOR_HOST=bucket.url,
        TENSORSTORE_GCS_HTTP_URL=bucket.url,
        FSSPEC_GCS='{"token": "anon"}',
        # These keep Google's clients from looking for credentials, or for the bucket's kind.
        NO_GCE_CHECK="true",
        GCE_METADATA_ROOT=bucket.url.removeprefix("http://"),
        GCE_METADATA_HOST=bucket.url.removeprefix("http://"),
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    )
    return bucket


def start_two(port):
    flags = f"--coordinator_address=127.0.0.1:{port}", "--num_processes=2"
    return [
        programs.start(*STUDY, *flags, f"--process_id={i}", "--workdir=gs://bucket/run")
        for i in range(2)
    ]


def main(local):
    bucket, rng, refused = start_bucket(), random.Random(0), collections.Counter()
    saving = threading.Event()

    def refuse(method, name):
        if method == "POST" and "/checkpoints/text-seed0/20" in name:
            saving.set()
        if rng.random() < 0.004:
            refused[status := rng.choice([429, 503])] += 1
            return status

    bucket.refuse = refuse
    killed = start_two(7001)
    try:
        while not saving.wait(1):
            for process in killed:
                assert process.poll() is None, process.stderr.read()
    finally:
        for process in killed:
            process.kill()
    kept = {x: made for x, made in bucket.objects.items() if "/text-seed0/0/" in x}
    assert kept and "run/report.html" not in bucket.objects

    resumed = start_two(7002)
    try:
        for process in resumed:
            programs.finish(process)
    finally:
        for process in resumed:
            process.kill()
    assert all(bucket.objects[name] == made for name, made in kept.items())
    assert refused[429] and refused[503] and "run/.lease" not in bucket.objects
    assert b"</html>" in bucket.objects["run/report.html"][0]
    assert any("/tensorboard/text-seed0/events" in name for name in bucket.objects)
    assert json.loads(bucket.objects["run/results.json"][0])

    programs.finish(programs.start(*STUDY, f"--workdir={local}"))
    for name in ("training", "alignment"):
        found = pd.read_csv(io.BytesIO(bucket.objects[f"run/{name}.csv"][0]))
        pd.testing.assert_frame_equal(found, pd.read_csv(f"{local}/{name}.csv"), atol=1e-3)

    bucket.refuse = lambda method, name: 401
    _, message = programs.finish(programs.start(*STUDY, "--workdir=gs://bucket/other"), status=1)
    assert message.count("\n") == 1 and "401" in message, message
    print(dict(refused))


if __name__ == "__main__":
    undrawn.skip_rendering()
    main(sys.argv[1])
