"""Formula text to terms, and the functions that a formula may use. No text is ever executed."""
