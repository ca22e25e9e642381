"""The part that runs inside each worker: it sees, fences and aborts. Standard library and torch only."""
