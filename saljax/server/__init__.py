"""The HTTP API and the web page of `saljax serve`."""
