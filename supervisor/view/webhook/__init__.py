"""Posts incidents and endings to `--webhook`."""
