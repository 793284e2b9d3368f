"""From the broker to a handler: a channel's feed, lanes by key, workers, retries and dead letters."""
