"""Plumbing that every layer shares. Nothing here imports torch."""

import os

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
