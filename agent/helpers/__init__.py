"""Programs that the agent runs as processes of their own. They import nothing from this package."""
