def is_experiment(p): return False
