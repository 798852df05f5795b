"""What the processes of the rows on serving real work run."""
