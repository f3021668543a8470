"""Makes a device's catalog match a source's, and keeps what its site has taught it."""
