"""One request type in, one stream of events out, whatever the dialect."""
