"""The benchmarks behind `glulam bench`. None of it is public API."""
