"""From keywords, configuration and old spellings to one resolved description of a job."""
