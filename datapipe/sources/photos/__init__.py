"""Images that stay encoded until a batch needs them."""
