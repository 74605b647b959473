"""The folder that is on ``PYTHONPATH`` while CUDA is simulated. Keep other modules out of it."""
