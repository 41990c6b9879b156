"""Image files: finding, labeling and decoding them."""
