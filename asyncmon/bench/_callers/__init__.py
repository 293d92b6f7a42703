"""Who calls the model: threads, processes and tasks, and what they measure."""
