"""The listeners that turn events into a console, files and an exit status."""
