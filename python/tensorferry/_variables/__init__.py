"""Variables, their optimizers and their checkpoints."""
