"""Starts engines and connects gateways to them."""
