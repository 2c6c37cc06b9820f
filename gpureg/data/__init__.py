"""Any input as a `Design`: named blocks of rows, and the ways to run a function over them."""
