"""One module for each parser, or family of parsers."""
