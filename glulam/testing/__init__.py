"""Helpers for layer unit tests. They need no test framework."""

from glulam.testing.compare import assert_close
from glulam.testing.modules import check_module
from glulam.testing.ranks import run_on_ranks

__all__ = ["assert_close", "check_module", "run_on_ranks"]
