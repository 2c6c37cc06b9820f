"""The multinomial logit: its sums over rows, their maximum, and designs for its robust errors."""
