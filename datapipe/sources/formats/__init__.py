"""One module for each format. This package imports none, so that each can be imported alone."""
