"""`hybrid-ep bench`: checks results, then times hybrid-ep beside its peers."""
