"""What every layer uses: errors, options, timeouts, the log and the interpreter's exit."""
