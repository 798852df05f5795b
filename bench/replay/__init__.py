"""What the processes of the replay and model store rows run."""
