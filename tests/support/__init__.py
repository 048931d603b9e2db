"""Helpers that several test files share."""

from pathlib import Path

STARTUP = str(Path(__file__).parent / "startup")
"""With this on its path, a new Python starts and ends sooner."""
