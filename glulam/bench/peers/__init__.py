"""What others compute for the same blocks. A package is imported only when its peer is made."""
