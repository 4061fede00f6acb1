"""Other trainers, each beside its own dispatcher."""
