"""Steps that read a whole graph, or give another with the same results."""
