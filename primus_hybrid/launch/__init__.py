"""Starting a job: what is refused beforehand, its ranks, sweeps and Slurm."""
