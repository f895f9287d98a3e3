"""`hushfleet demo`: a whole fleet on one machine, made of the product's own commands."""

DEFAULT_OUT = "hushfleet-demo"
