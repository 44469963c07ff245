"""What only some models or requests need in a step."""
