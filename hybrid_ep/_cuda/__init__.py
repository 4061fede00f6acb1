"""The CUDA back end. Importing it needs the extension, but no GPU."""
