"""What happens in which order, on either back end."""
