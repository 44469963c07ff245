"""How ranks divide a model, and the collectives between them."""
