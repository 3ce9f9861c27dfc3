# The defaults of DRMAACluster's keywords, as `dask config list` shows them. help(DRMAACluster)
# explains each. A null is not set, so the site, the allocation or another keyword decides.
#
# The keys that take a dict are not listed, since Dask would let the default replace any
# mistaken value: env, resources, scheduler-job, scheduler-options and template.
drmaa:
  # What each job asks for
  nodes: null
  cores: null
  processes: null
  memory: null
  max-memory: null
  walltime: null
  gpus: null
  queue: null
  account: null
  project: null
  job-name: null
  job-cpu: null
  job-mem: null
  job-arrays: true
  job-extra-directives: []
  job-directives-skip: []
  resource-spec: null
  parallel-environment: null
  memory-resource: null
  gpu-resource: null

  # What runs in a job
  login-shell: false
  job-script-prologue: []
  job-script-epilogue: []
  python: null
  script: null
  worker-extra-args: []
  interface: null
  local-directory: $TMPDIR
  nanny: true

  # Time limits
  death-timeout: 60s
  start-timeout: 5m
  retry-timeout: 30m
  batch-timeout: 60s
  unused-timeout: 1h
  max-idle: null
  task-timeout: null
  task-duration: null

  # The whole cluster
  n-workers: null
  name: null
  backend: auto
  dialect: null
  security: true
  share-with: []
  log-directory: dask-logs
  store-directory: null
  max-store: 10GiB
  connection-file: null
  max-jobs: 10000
  max-core-hours: null
  silence-logs: warning
