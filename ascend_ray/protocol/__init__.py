"""What the gateway, the engine and the ranks say to each other."""
