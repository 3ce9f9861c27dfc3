"""What people see of a cluster."""
