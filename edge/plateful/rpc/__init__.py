"""Shared by the client and the server: addresses, roles, certificates and statuses."""
