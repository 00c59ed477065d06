"""Embed a cohort on SLURM jobs that Dask starts and ends as they are needed, over TLS.

    pip install 'wsitool[cluster]' dask-jobqueue cryptography
    python dask_slurm.py slides/ ENCODER INTERFACE    # such as: uni ib0

Run it from storage that all nodes share. It was tested with a mock of SLURM, not on a real cluster.
"""

import logging
import sys

import dask
from dask_jobqueue import SLURMCluster
from distributed import Security

import wsitool

slides, encoder, interface = sys.argv[1:]
logging.basicConfig(format="%(message)s")
logging.getLogger("wsitool").setLevel(logging.INFO)

# A scheduler executes any code that it receives, so clients must authenticate with this run's key.
keys = Security.temporary()
client_keys = {"cert": keys.tls_client_cert, "key": keys.tls_client_key}
dask.config.set(
    {"distributed.comm.tls.ca-file": keys.tls_ca_file, "distributed.comm.tls.client": client_keys}
)

with SLURMCluster(
    cores=1,  # a worker takes one slide at a time,
    job_cpu=16,  # and reads it on all of its job's cores
    memory="32GB",
    walltime="08:00:00",
    job_extra_directives=["--gpus=1"],
    interface=interface,
    security=keys,
    shared_temp_directory=".",
    scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
) as cluster:
    cluster.adapt(maximum_jobs=20)
    wsitool.embed(
        slides,
        "features",
        request=wsitool.Request(encoder=encoder),
        execution=wsitool.Execution(scheduler=cluster.scheduler_address),
    )
