"""Operations on many devices at once, as a gRPC client of each. There is no fleet server."""
