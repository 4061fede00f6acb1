"""The processes, namespaces and profiles that the tests run on."""
