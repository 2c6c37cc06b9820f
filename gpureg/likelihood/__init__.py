"""Maximum likelihood for generalised linear models, on the same designs and factors."""
