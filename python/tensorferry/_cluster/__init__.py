"""Jobs of tasks, and placing work on them."""
