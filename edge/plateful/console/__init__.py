"""The technician's web console: static files and a JSON gateway to the gRPC API."""
