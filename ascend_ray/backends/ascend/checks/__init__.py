"""The self-check: small uses of each form, compared with the portable operator."""
