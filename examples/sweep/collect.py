"""In the morning: write the results to a file, and say what has failed and what it has cost."""

import csv

from distributed import wait

from dask_drmaa import DRMAACluster

# If the scheduler has ended meanwhile, this starts another. Reading needs no worker.
with DRMAACluster.from_name("sweep") as cluster, cluster.get_client() as client:
    rates, means = client.get_dataset("rates"), client.get_dataset("means")
    wait(means)
    finished = {rate: it for rate, it in zip(rates, means, strict=True) if it.status == "finished"}
    with open("results.csv", "w", newline="") as file:
        csv.writer(file).writerows([("rate", "mean"), *client.gather(finished).items()])

    print(f"{len(finished)} results are in results.csv.")
    for failure in cluster.failures():
        print(f"{failure['function']}({failure['arguments']}): {failure['cause']}")
    print(cluster.usage())
print("To delete the cluster's own copy: dask-drmaa stop sweep")
