"""How ranks reach each other: windows in a node, rails between nodes, and the store."""
