"""Windows of steps and queues of rollouts: the work, and each side of it."""
