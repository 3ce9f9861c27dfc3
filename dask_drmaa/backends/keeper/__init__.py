"""The child process that holds a session, and the driver's side of it."""
