"""From the description of a job to a template, a job script and its files."""
