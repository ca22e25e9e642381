"""What users see of a job: in the terminal, on the page, in the metrics and through the webhook."""
