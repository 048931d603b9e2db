"""The graph that layers record: nodes, their shape rules, and the network that collects them."""
