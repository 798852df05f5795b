"""Worker processes behind one address."""
