"""From a user's sources to rows to cached tokens, and a preview of them."""
