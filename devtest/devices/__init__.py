"""Device types: what each can do, and which ones a run uses."""
