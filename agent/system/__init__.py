"""What several parts of the agent need from the operating system."""
