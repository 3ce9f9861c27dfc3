# Grid Engine, Slurm and HTCondor, and the tests that run on them. See docs/contributing.md.
ARG BASE=docker.io/library/debian:13-slim
FROM ${BASE}

COPY scripts/install-batch-systems /usr/local/sbin/
RUN install-batch-systems condor ca-certificates procps && rm -rf /var/lib/apt/lists/*

# HTCondor refuses jobs from root.
RUN useradd --create-home tester
USER tester
WORKDIR /home/tester/dask_drmaa
COPY --chown=tester . .
RUN python3 -m venv ../venv && ../venv/bin/pip install --no-cache-dir '.[test]'
ENV PATH=/home/tester/venv/bin:$PATH

ENTRYPOINT ["pytest", "-p", "no:cacheprovider", "--numprocesses=4", "--systems=gridengine,slurm,htcondor,local,toy"]
