"""Text, HTML and notebook views of a cluster, its jobs and its usage."""
