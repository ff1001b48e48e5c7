"""This machine: its devices, its network interfaces, its place in a job, and what is known to go wrong on it."""
