"""What the agent imports too. Nothing here needs torch."""
