"""What every route needs of HTTP: bodies, errors, keys, request ids and streams."""
