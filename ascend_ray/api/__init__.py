"""HTTP: schemas, routes, errors and authentication."""
