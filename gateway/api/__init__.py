"""HTTP. A dialect turns its body into the one request type, and renders the one stream."""
