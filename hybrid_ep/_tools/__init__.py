"""The command line, with its benchmark and its doctor."""
