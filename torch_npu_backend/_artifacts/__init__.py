"""Built programs as bytes, and the cache that keeps them."""
