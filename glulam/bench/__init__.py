"""The MLP benchmark behind `glulam bench`. None of it is public API."""
