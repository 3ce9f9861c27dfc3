"""What is wanted, what exists, and what to do about the difference. No I/O and no clock."""
