"""Helpers for layer unit tests. They need no test framework, and fail with `AssertionError`."""

from glulam.testing.compare import assert_close
from glulam.testing.modules import check_module

__all__ = ["assert_close", "check_module"]
