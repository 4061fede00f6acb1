"""`hybrid-ep doctor`, and the self-test that it shares with scripts/soak.py."""
