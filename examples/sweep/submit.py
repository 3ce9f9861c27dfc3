"""In the evening: submit a sweep, and exit. Six of its 300 rates are too high, and will fail."""

from model import mean_population

from dask_drmaa import DRMAACluster

rates = [round(1.07 + 0.01 * step, 2) for step in range(300)]

# The scheduler gets a job of its own, and a successor if the sweep outlasts that.
cluster = DRMAACluster.detached(
    "sweep", scheduler_job={"walltime": "2d"}, memory="1GiB", task_timeout="1h"
)
with cluster, cluster.get_client() as client:
    cluster.adapt(maximum=4)
    client.publish_dataset(rates=rates, means=client.map(mean_population, rates))
print("Submitted. To see how far it is: dask-drmaa status sweep")
