"""Recovery: a job's state, its phases, and the moves between them."""
