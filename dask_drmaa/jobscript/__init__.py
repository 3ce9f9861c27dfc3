"""Turn the description of a job into a DRMAA template, a job script and the files it reads."""
