"""Who computes which tokens in a step, and in which cache blocks. It sees only integers."""
