"""The Megatron integration."""
