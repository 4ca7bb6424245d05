"""From trees to jobs and from prompts to batches, for any back end."""
