"""From `publish` to the broker: decorators, the router, a channel's encoding, and its outlet."""
