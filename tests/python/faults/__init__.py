"""What happens when processes die, stall, lie or run out of something, and networks fail."""
